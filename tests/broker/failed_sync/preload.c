// An LD_PRELOAD library that fails the first fdatasync after a write that contains MARKER.
//
// After such a failure Linux keeps the pages readable and marks them as clean, so they reach the
// disk only if they are written again. Two files record that state across restarts: FAILED_PATH
// exists once the sync has failed, and SYNCED_PATH once a later write of MARKER has been synced.
// The test defines all three macros.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <unistd.h>

// The file descriptor that has an unsynced write of MARKER, or -1.
static _Atomic int dirty_fd = -1;

ssize_t pwrite64(int fd, const void *buffer, size_t length, off64_t offset) {
    ssize_t (*real_pwrite64)(int, const void *, size_t, off64_t) = dlsym(RTLD_NEXT, "pwrite64");
    if (memmem(buffer, length, MARKER, strlen(MARKER))) {
        dirty_fd = fd;
    }
    return real_pwrite64(fd, buffer, length, offset);
}

int fdatasync(int fd) {
    int (*real_fdatasync)(int) = dlsym(RTLD_NEXT, "fdatasync");
    if (fd == dirty_fd) {
        dirty_fd = -1;
        if (access(FAILED_PATH, F_OK) != 0) {
            close(creat(FAILED_PATH, 0600));
            errno = EIO;
            return -1;
        }
        close(creat(SYNCED_PATH, 0600));
    }
    return real_fdatasync(fd);
}
