millrace_test(server USES server support LINKS GTest::gmock)
target_sources(test_server PRIVATE ../engine/rig.cpp ../engine/tiny_model.cpp)
