/* Preloaded on Linux, it stands between a process and the files below the folder $DISK.
 *
 * While the file $DISK_FULL exists, each write there fails for lack of space.
 * With $DISK_SYNCED set, that folder gets what a power loss would leave: under its inode number, each file as it was
 * last synced, and each folder's list of names. The process stops itself before every sync, to be looked at.
 */
#define _GNU_SOURCE
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

static int is_on_disk(int fd, char *path) {
    char name[32];
    const char *disk = getenv("DISK");
    snprintf(name, sizeof name, "/proc/self/fd/%d", fd);
    ssize_t length = readlink(name, path, PATH_MAX - 1);
    path[length < 0 ? 0 : length] = 0;
    return disk && !strncmp(path, disk, strlen(disk));
}

static int is_full(int fd) {
    char path[PATH_MAX];
    const char *flag = getenv("DISK_FULL");
    int before = errno, full = flag && !access(flag, F_OK) && is_on_disk(fd, path);
    errno = full ? ENOSPC : before;
    return full;
}

ssize_t write(int fd, const void *data, size_t size) {
    return is_full(fd) ? -1 : syscall(SYS_write, fd, data, size);
}

ssize_t pwrite(int fd, const void *data, size_t size, off_t at) {
    return is_full(fd) ? -1 : syscall(SYS_pwrite64, fd, data, size, at);
}

ssize_t pwrite64(int fd, const void *data, size_t size, off64_t at) { return pwrite(fd, data, size, at); }

/* A link keeps the inode's number from being given to another file. */
static void pin(int folder, const char *name, const char *synced, unsigned long inode) {
    char target[PATH_MAX];
    snprintf(target, sizeof target, "%s/pin-%lu", synced, inode);
    linkat(folder, name, AT_FDCWD, target, 0);
}

static void keep_names(const char *path, const char *synced, FILE *copy) {
    DIR *folder = opendir(path);
    for (struct dirent *entry; (entry = readdir(folder));) {
        struct stat about;
        if (entry->d_name[0] == '.' || fstatat(dirfd(folder), entry->d_name, &about, 0)) continue;
        pin(dirfd(folder), entry->d_name, synced, about.st_ino);
        fprintf(copy, "%lu %o %s\n", about.st_ino, about.st_mode, entry->d_name);
    }
    closedir(folder);
}

static void keep_bytes(int fd, const char *path, FILE *copy) {
    /* Closing a second descriptor would drop SQLite's locks, so there is one only for a file that cannot be read. */
    int source = (fcntl(fd, F_GETFL) & O_ACCMODE) == O_WRONLY ? open(path, O_RDONLY) : fd;
    char block[65536];
    off_t at = 0;
    for (ssize_t size; (size = pread(source, block, sizeof block, at)) > 0; at += size) fwrite(block, 1, size, copy);
    if (source != fd) close(source);
}

int fsync(int fd) {
    char path[PATH_MAX], target[PATH_MAX];
    const char *synced = getenv("DISK_SYNCED");
    struct stat about;
    if (!synced || !is_on_disk(fd, path) || fstat(fd, &about)) return syscall(SYS_fsync, fd);
    raise(SIGSTOP);
    snprintf(target, sizeof target, "%s/%lu", synced, about.st_ino);
    FILE *copy = fopen(target, "w");
    pin(AT_FDCWD, path, synced, about.st_ino);
    S_ISDIR(about.st_mode) ? keep_names(path, synced, copy) : keep_bytes(fd, path, copy);
    return fclose(copy);
}

int fdatasync(int fd) { return getenv("DISK_SYNCED") ? fsync(fd) : syscall(SYS_fdatasync, fd); }
