#pragma once

namespace millrace::os {

/// Gives the heap's free pages back to the system. Left alone, each thread's part of the heap keeps the most that it
/// ever held.
void trim_heap();

}  // namespace millrace::os
