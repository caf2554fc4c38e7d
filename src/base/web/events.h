#pragma once

/// In a browser, all threads take turns in one worker. A thread runs until it waits.
namespace millrace::os {

/// Lets the other threads and the browser's pending tasks run.
void take_turns();

/// Waits until JavaScript calls `Module.signalEvent()`, or a few milliseconds.
void await_event();

}  // namespace millrace::os
