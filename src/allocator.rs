//! Keeps the C allocator from holding on to the memory of a finished upload.

/// By default glibc keeps a heap for each thread, and once a large buffer has been freed it serves
/// those from the heaps too. Our work moves between threads, so each heap grows to the peak.
#[cfg(all(target_os = "linux", target_env = "gnu"))]
#[expect(unsafe_code, reason = "no safe binding has this call")]
pub fn tune() {
    use nix::libc::{M_ARENA_MAX, M_MMAP_THRESHOLD, M_TRIM_THRESHOLD, mallopt};
    // A batch of pages stays in the heap, where it is reused with no page faults.
    for (setting, value) in
        [(M_ARENA_MAX, 1), (M_MMAP_THRESHOLD, 2 << 20), (M_TRIM_THRESHOLD, 8 << 20)]
    {
        // SAFETY: it takes two integers, and `main` calls this before any other thread exists.
        unsafe { mallopt(setting, value) };
    }
}

#[cfg(not(all(target_os = "linux", target_env = "gnu")))]
pub fn tune() {}
