/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The ioctls of gpumemfs; see gpumem(4). Numbers and layouts never change, and are the same for
 * 32-bit and 64-bit programs.
 *
 * A control descriptor is an open /dev/gpumem or sys/ctl. Each call below says where it works:
 *
 *   anywhere   on a control descriptor, or on any open file or directory of the mount
 *   file       on an open file, with a handle of 0; or on a control descriptor, with the handle
 *   control    on a control descriptor
 *
 * Elsewhere it fails with ENOTTY, as an unknown call does. A descriptor acts for the user who
 * opened it. Root and the mounting user count as the owner of every file.
 *
 * Zero each struct, then fill in what is not marked "out". Errors that the calls share:
 *
 *   EINVAL     an unknown flag, or a reserved word that is not zero
 *   ENODEV     no such device
 *   ENOENT     an unknown handle, or one that has been released, deleted or swept
 *   EACCES     another user's handle
 *   ESTALE     a generation that is neither 0 nor the file's
 *   ENOSPC     no room on the device, or in staging
 *   EINTR      a signal arrived while the call waited
 *   EDQUOT     the user is at a GPUMEM_IOC_MAX_ limit, or at one on names or memory
 *   EBADF      a read-only control descriptor, which takes only INFO, DEVICE, EXPLAIN, STAT and
 *              IS_FINALIZED
 */
#ifndef GPUMEM_IOCTL_H
#define GPUMEM_IOCTL_H

#include <linux/ioctl.h>
#include <linux/types.h>

#define GPUMEM_IOC_VERSION 1

#define GPUMEM_IOC_MAX_TICKETS 1024 /* per user: tickets not yet used or expired */
#define GPUMEM_IOC_MAX_HOLDS 262144 /* per user: attachments, working sets and their members */
#define GPUMEM_IOC_MAX_SET 16384 /* members of one working set */
#define GPUMEM_IOC_SET_BATCH 1000 /* members in one call */
#define GPUMEM_IOC_MAX_VICTIMS 512
#define GPUMEM_IOC_TICKET_SECONDS 30

/** GPUMEM_IOC_HANDLE_DEVICE() - the N of the devN that a handle lies on. */
#define GPUMEM_IOC_HANDLE_DEVICE(handle) ((__u32)((__u64)(handle) >> 52))

/* Flags. Each call names those that it takes. */
#define GPUMEM_IOC_TIMEOUT (1u << 0) /* wait for memory for timeout_ms, not the mount's wait= */
#define GPUMEM_IOC_WRITABLE (1u << 1)
#define GPUMEM_IOC_MORE (1u << 2)
#define GPUMEM_IOC_KEEP (1u << 3)
#define GPUMEM_IOC_DRY_RUN (1u << 4)
#define GPUMEM_IOC_CLEAR_PINS (1u << 5)
#define GPUMEM_IOC_SWAPPABLE (1u << 6)

/* Features */
#define GPUMEM_IOC_FEATURE_SWAP (1u << 0) /* swap= is not 0 */
#define GPUMEM_IOC_FEATURE_CHARDEV (1u << 1) /* the character device exists */
#define GPUMEM_IOC_FEATURE_DIRECT_MMAP \
	(1u << 2) /* files bypass the page cache, yet can be mapped */
#define GPUMEM_IOC_FEATURE_HOST_POINTERS (1u << 3) /* the CPU can use device pointers */

/**
 * struct gpumem_ioc_info - the daemon. Every field but @flags is an output, and all text ends with
 * a NUL.
 * @instance: random, and different each time that a daemon starts
 * @pid: the daemon's, in its own PID namespace
 * @driver: "cuda" or "emu"
 * @chardev: the name under /dev, or ""
 * @socket: the attach socket. This path and the next two are in the daemon's mount namespace.
 * @driver_path: the library that the daemon has loaded
 * @emu_settings: the emulator's environment, as lines of GPUMEM_EMU_NAME=value
 * @pid_namespace: the inode of the daemon's /proc/self/ns/pid, or 0. Every process ID that the
 *	daemon gives is of that namespace.
 */
struct gpumem_ioc_info {
	__u32 flags;
	__u32 version;
	__u64 features;
	__u64 instance;
	__u32 devices;
	__u32 pid;
	__u32 uid;
	__u32 driver_version;
	char driver[16];
	char chardev[256];
	char socket[112];
	char mountpoint[4096];
	char driver_path[4096];
	char emu_settings[2048];
	__u64 pid_namespace;
	__u64 reserved[15];
};

/**
 * struct gpumem_ioc_device - one devN. Every field but @flags and @device is an output. The
 * counters are those of sys/devN/stats.
 * @uuid: as nvidia-smi prints it
 * @lost: 1 after a fatal GPU error
 */
struct gpumem_ioc_device {
	__u32 flags;
	__u32 device;
	char name[128];
	char uuid[48];
	__u32 ordinal;
	__u32 lost;
	__u64 granularity;
	__u64 memory_bytes;
	__u64 limit_bytes;
	__u64 device_bytes;
	__u64 used_bytes;
	__u64 pinned_bytes;
	__u64 swapped_bytes;
	__u64 staging_bytes;
	__u64 deleted_bytes;
	__u64 files;
	__u64 swap_in_bytes;
	__u64 swap_out_bytes;
	__u64 compactions;
	__u64 alloc_failures;
	__u64 reserved[16];
};

/** struct gpumem_ioc_scope - a request about a whole device. @count: out; see each ioctl. */
struct gpumem_ioc_scope {
	__u32 flags;
	__u32 device;
	__u64 count;
	__u64 reserved[2];
};

/** struct gpumem_ioc_mode - a request that has no arguments. */
struct gpumem_ioc_mode {
	__u32 flags;
	__u32 reserved[7];
};

/** struct gpumem_ioc_victim - a file that loses @bytes to eviction. @unpinned: 1 if unpinned. */
struct gpumem_ioc_victim {
	__u64 handle;
	__u64 bytes;
	__u32 unpinned;
	__u32 reserved;
};

/**
 * struct gpumem_ioc_room - a request to evict until the driver has @bytes free.
 * @hold_ms: how long to keep files from using that memory again. The fields after this one are
 *   outputs, and are set on failure too.
 * @free_bytes: what the driver has free
 * @possible_bytes: after ENOSPC, the most that could be made free
 * @evicted_bytes: the total evicted, from the @count @victims and from any files that did not fit
 *   in that array
 * @unpinned: how many files were unpinned
 */
struct gpumem_ioc_room {
	__u32 flags;
	__u32 device;
	__u64 bytes;
	__u64 hold_ms;
	__u64 free_bytes;
	__u64 possible_bytes;
	__u64 evicted_bytes;
	__u32 unpinned;
	__u32 count;
	__u64 reserved[4];
	struct gpumem_ioc_victim victims[GPUMEM_IOC_MAX_VICTIMS];
};

/* gpumem_ioc_stat.state */
#define GPUMEM_IOC_RESIDENT 0
#define GPUMEM_IOC_PARTIAL 1
#define GPUMEM_IOC_SWAPPED 2

/* gpumem_ioc_stat.status */
#define GPUMEM_IOC_STATUS_PIN (1u << 0) /* the file is pinned */
#define GPUMEM_IOC_STATUS_DELETED (1u << 1)
#define GPUMEM_IOC_STATUS_TEMPORARY (1u << 2)
#define GPUMEM_IOC_STATUS_FINALIZED (1u << 3)
#define GPUMEM_IOC_STATUS_SHARED (1u << 4) /* readers may attach */

/**
 * struct gpumem_ioc_stat - one file. Every field is an output; @handle and @generation are also
 * inputs.
 * @size: as requested
 * @granted: @start and @size, rounded up to a block or a granule
 * @version: rises whenever the contents may have changed
 * @idle_ms: since it was last read, written or held
 * @start: where the first byte lies in the first extent
 * @pins: all holds: its pin, attachments and working sets
 * @writers: how many of the @attaches are writable
 */
struct gpumem_ioc_stat {
	__u32 flags;
	__u32 device;
	__u64 handle;
	__u64 generation;
	__u64 size;
	__u64 granted;
	__u64 resident_bytes;
	__u64 version;
	__u64 idle_ms;
	__u32 start;
	__u32 state;
	__u32 status;
	__u32 uid;
	__u32 pins;
	__u32 attaches;
	__u32 writers;
	__u32 reserved[9];
};

/** struct gpumem_ioc_file - a request about one file. @value: 0, unless the ioctl uses it. */
struct gpumem_ioc_file {
	__u32 flags;
	__u32 timeout_ms;
	__u64 handle;
	__u64 generation;
	__u64 value;
	__u64 reserved[2];
};

/**
 * struct gpumem_ioc_ticket - permission to attach a file, to be used once on the attach socket.
 * @handle: also out
 * @instance: out: identifies the daemon that issued the ticket
 * @secret: out
 */
struct gpumem_ioc_ticket {
	__u32 flags;
	__u32 reserved[5];
	__u64 handle;
	__u64 generation;
	__u64 instance;
	__u8 secret[16];
};

/**
 * struct gpumem_ioc_alloc - a new temporary of @count times @size bytes, all zeros.
 * @mode: its permissions, up to 0777; 0 means 0600
 * @start: as for GPUMEM_IOC_SET_START
 * @handle: out, as are the two fields after it. In 16 hex digits it is also the file's name.
 */
struct gpumem_ioc_alloc {
	__u32 flags;
	__u32 timeout_ms;
	__u32 device;
	__u32 mode;
	__u64 count;
	__u64 size;
	__u64 start;
	__u64 handle;
	__u64 generation;
	__u64 granted;
	__u64 reserved[4];
};

/** struct gpumem_ioc_directory - where a descriptor's temporaries are. @name: out, within devN. */
struct gpumem_ioc_directory {
	__u32 flags;
	__u32 device;
	char name[64];
	__u64 reserved[2];
};

struct gpumem_ioc_member {
	__u64 handle;
	__u64 generation;
};

/**
 * struct gpumem_ioc_set - a working set, or a part of one.
 * @set: 0 to begin one, or what the previous part returned; out: its number
 * @failed: out, on failure too: the index, in the whole set, of the member that failed, or ~0
 */
struct gpumem_ioc_set {
	__u32 flags;
	__u32 timeout_ms;
	__u64 set;
	__u32 count;
	__u32 failed;
	__u64 reserved[2];
	struct gpumem_ioc_member members[GPUMEM_IOC_SET_BATCH];
};

/** struct gpumem_ioc_unset - @set: a working set's number, or 0 for all of the descriptor's. */
struct gpumem_ioc_unset {
	__u32 flags;
	__u32 reserved[5];
	__u64 set;
};

/** struct gpumem_ioc_explain - @error: a positive errno. @text: out, as "cause; remedy". */
struct gpumem_ioc_explain {
	__u32 flags;
	__u32 error;
	__u64 reserved[3];
	char text[2048];
};

/**
 * struct gpumem_ioc_program - what `gpumem run` says about the program that has a descriptor.
 * @priority: of its files and its requests for room
 * @group: a number that it shares with its parent and children, or 0. Each user has their own.
 * @limit: the most that the group, which must not be 0, may have on each device; or 0. Each
 *	GPUMEM_IOC_ALLOC counts, in whole granules, until GPUMEM_IOC_RELEASE or until it is freed.
 * @used: out: what the group has on @device now
 */
struct gpumem_ioc_program {
	__u32 flags;
	__u32 device;
	__s64 priority;
	__u64 group;
	__u64 limit;
	__u64 used;
	__u64 reserved[3];
};

/**
 * struct gpumem_ioc_label - what a file is to its program. Zero or "" leaves a field as it is.
 * @address: where the program has it mapped; all ones if it no longer has
 * @sequence: 1 for the program's first file, and so on
 * @allocator: the call that made it
 * @reason: why it is held firmly
 */
struct gpumem_ioc_label {
	__u32 flags;
	__u32 reserved[5];
	__u64 handle;
	__u64 generation;
	__u64 address;
	__u64 sequence;
	char allocator[32];
	char reason[96];
};

/**
 * struct gpumem_ioc_pause - a process, by one of these two.
 * @pid: in the daemon's PID namespace, or 0. Out: the process that @directory belongs to.
 * @directory: the name in devN (@device) of the directory of its temporaries, or ""
 */
struct gpumem_ioc_pause {
	__u32 flags;
	__u32 device;
	__u32 pid;
	__u32 reserved[5];
	char directory[256];
};

#define GPUMEM_IOC_TYPE 0xe7
#define GPUMEM_IOC_(number, name) _IOWR(GPUMEM_IOC_TYPE, number, struct gpumem_ioc_##name)

/* The mount and its devices */

/** GPUMEM_IOC_INFO - anywhere: the version, the features, and what a client needs to attach. */
#define GPUMEM_IOC_INFO GPUMEM_IOC_(0x00, info)

/** GPUMEM_IOC_DEVICE - anywhere: describe a device. */
#define GPUMEM_IOC_DEVICE GPUMEM_IOC_(0x01, device)

/**
 * GPUMEM_IOC_EVICT_DEVICE - control: swap out every file that is not held, until staging is full.
 * @count is the bytes that files still have on the device. EPERM unless root or the mounting user.
 */
#define GPUMEM_IOC_EVICT_DEVICE GPUMEM_IOC_(0x02, scope)

/**
 * GPUMEM_IOC_COMPACT - control: pack small files, and give spare memory back to the driver.
 * @count is the bytes given back. EPERM unless root or the mounting user.
 */
#define GPUMEM_IOC_COMPACT GPUMEM_IOC_(0x03, scope)

/**
 * GPUMEM_IOC_MAKE_ROOM - control: evict from the device, then from the other devices on its GPU,
 * until the driver has enough memory free. Flags: DRY_RUN changes nothing. CLEAR_PINS unpins files
 * if necessary. KEEP makes the reservation (@hold_ms) outlast the descriptor. EPERM unless the
 * caller is root or the mounting user.
 */
#define GPUMEM_IOC_MAKE_ROOM GPUMEM_IOC_(0x04, room)

/**
 * GPUMEM_IOC_END_HOLDS - control: end every reservation that GPUMEM_IOC_MAKE_ROOM has made on the
 * device's GPU. EPERM unless the caller is root or the mounting user.
 */
#define GPUMEM_IOC_END_HOLDS GPUMEM_IOC_(0x05, scope)

/**
 * GPUMEM_IOC_DELETE_KILLS - control: until the descriptor is closed, what the calling process
 * deletes is treated as under delete=kill. Every field is zero. ESRCH if the process is outside the
 * daemon's PID namespace.
 */
#define GPUMEM_IOC_DELETE_KILLS GPUMEM_IOC_(0x06, mode)

/**
 * GPUMEM_IOC_EXPLAIN - anywhere: why the calling thread has just had ENOSPC, EDQUOT, EFBIG, ENFILE,
 * EIO or ENOMEM from this daemon, by a system call, an ioctl or the attach socket. A refusal is
 * explained once, within ten seconds. ENOENT if the daemon knows no more than the errno says.
 */
#define GPUMEM_IOC_EXPLAIN GPUMEM_IOC_(0x0f, explain)

/*
 * Files. Where an ioctl needs write access, the file's owner has it whatever the mode, and a caller
 * without it gets EACCES. "Takes TIMEOUT" means that it accepts the flag GPUMEM_IOC_TIMEOUT.
 */

/** GPUMEM_IOC_STAT - file: describe the file. */
#define GPUMEM_IOC_STAT GPUMEM_IOC_(0x10, stat)

/** GPUMEM_IOC_PIN - file: swap the file in and pin it. Needs write access. Takes TIMEOUT. */
#define GPUMEM_IOC_PIN GPUMEM_IOC_(0x11, file)

/** GPUMEM_IOC_UNPIN - file: unpin the file. Needs write access. */
#define GPUMEM_IOC_UNPIN GPUMEM_IOC_(0x12, file)

/** GPUMEM_IOC_PREFETCH - file: swap the file in without pinning it. Takes TIMEOUT. */
#define GPUMEM_IOC_PREFETCH GPUMEM_IOC_(0x13, file)

/** GPUMEM_IOC_EVICT - file: swap the file out. Needs write access. EBUSY if it is held. */
#define GPUMEM_IOC_EVICT GPUMEM_IOC_(0x14, file)

/**
 * GPUMEM_IOC_SET_START - file: put @value bytes of padding before the file's first byte. Needs
 * write access. Takes TIMEOUT. EINVAL if @value is a granule or more; EBUSY if the file has been
 * written to.
 */
#define GPUMEM_IOC_SET_START GPUMEM_IOC_(0x15, file)

/** GPUMEM_IOC_SHARE - file: @value 1 lets readers attach, 0 only writers. EPERM if not owner. */
#define GPUMEM_IOC_SHARE GPUMEM_IOC_(0x16, file)

/**
 * GPUMEM_IOC_TICKET - file: get a ticket. Needs write access, unless the file is shared with
 * readers. With WRITABLE it is for a writable attach: EBADF on a file not open for writing.
 */
#define GPUMEM_IOC_TICKET GPUMEM_IOC_(0x17, ticket)

/*
 * Temporaries. They are in devN/COMM-PID/, a directory that belongs to the control descriptor.
 * Closing the descriptor deletes the directory and everything that was created in it. Anything that
 * has been moved out is kept, and everything is kept if the directory itself has been renamed.
 */

/**
 * GPUMEM_IOC_ALLOC - control: make a temporary. Takes TIMEOUT. EOVERFLOW if @count * @size needs
 * more than 63 bits; EFBIG past the device's limit; EACCES if the user may not create files in
 * devN.
 */
#define GPUMEM_IOC_ALLOC GPUMEM_IOC_(0x20, alloc)

/** GPUMEM_IOC_RELEASE - control: delete a temporary. EPERM if it is not this descriptor's. */
#define GPUMEM_IOC_RELEASE GPUMEM_IOC_(0x21, file)

/**
 * GPUMEM_IOC_RELEASE_ALL - control: delete this descriptor's temporaries on a device, or on all
 * for GPUMEM_IOC_ALL_DEVICES. @count is how many files that was.
 */
#define GPUMEM_IOC_RELEASE_ALL GPUMEM_IOC_(0x22, scope)
#define GPUMEM_IOC_ALL_DEVICES 0xffffffffu

/**
 * GPUMEM_IOC_DIRECTORY - control: get the directory's name, creating it if necessary. With KEEP,
 * from now on closing the descriptor leaves its directories as they are, on every device.
 */
#define GPUMEM_IOC_DIRECTORY GPUMEM_IOC_(0x23, directory)

/**
 * GPUMEM_IOC_FINALIZE - control: allow GPUMEM_IOC_SWEEP, or a memory shortage, to delete a
 * temporary once it is not held. It is not an error if the temporary is already gone. EPERM if the
 * file is not a temporary.
 */
#define GPUMEM_IOC_FINALIZE GPUMEM_IOC_(0x24, file)

/**
 * GPUMEM_IOC_IS_FINALIZED - control: set @value to 1 if it is finalized, or if that handle or that
 * generation of it is gone; otherwise to 0.
 */
#define GPUMEM_IOC_IS_FINALIZED GPUMEM_IOC_(0x25, file)

/**
 * GPUMEM_IOC_SWEEP - control: delete the finalized temporaries that are not held, on a device or on
 * GPUMEM_IOC_ALL_DEVICES. @count is how many files that was.
 */
#define GPUMEM_IOC_SWEEP GPUMEM_IOC_(0x26, scope)

/* Working sets. They belong to the control descriptor, and end when it is closed. */

/**
 * GPUMEM_IOC_PIN_SET - control: swap the members in and keep them resident, all or none. Takes
 * TIMEOUT. A call with MORE only records its members; the next call without MORE acts on them all.
 * A failure discards the set. E2BIG past GPUMEM_IOC_SET_BATCH or GPUMEM_IOC_MAX_SET. ENOENT if @set
 * is not 0 and is not a set whose last part had MORE.
 */
#define GPUMEM_IOC_PIN_SET GPUMEM_IOC_(0x30, set)

/** GPUMEM_IOC_UNPIN_SET - control: end a working set. ENOENT if there is none by that number. */
#define GPUMEM_IOC_UNPIN_SET GPUMEM_IOC_(0x31, unset)

/* Programs under `gpumem run` */

/**
 * GPUMEM_IOC_PROGRAM - control: say that this descriptor's temporaries are a program's memory, and
 * with SWAPPABLE that it leases them. It may be repeated. EPERM for a priority above 0, unless the
 * caller is root or the mounting user. Past the limit, GPUMEM_IOC_ALLOC fails with EDQUOT.
 */
#define GPUMEM_IOC_PROGRAM GPUMEM_IOC_(0x40, program)

/**
 * GPUMEM_IOC_LABEL - control: describe a file that was allocated after GPUMEM_IOC_PROGRAM; EPERM
 * for any other. EINVAL unless each text is printable ASCII that ends with a NUL.
 */
#define GPUMEM_IOC_LABEL GPUMEM_IOC_(0x41, label)

/**
 * GPUMEM_IOC_PAUSE - control: recall a process's leases, have their files swapped out, and make its
 * later uses wait. It returns at once. DRY_RUN changes nothing. EPERM unless the caller is that
 * process's user, root or the mounting user; ESRCH if it is not connected to the daemon; EOPNOTSUPP
 * if it has never had a lease; ENOTDIR if @directory is not a control descriptor's.
 */
#define GPUMEM_IOC_PAUSE GPUMEM_IOC_(0x42, pause)

/** GPUMEM_IOC_RESUME - control: undo GPUMEM_IOC_PAUSE, with the same flags and permissions. */
#define GPUMEM_IOC_RESUME GPUMEM_IOC_(0x43, pause)

#endif
