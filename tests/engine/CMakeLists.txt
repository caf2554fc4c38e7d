millrace_test(engine USES support engine LINKS GTest::gmock)
