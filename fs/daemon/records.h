/* SPDX-License-Identifier: Apache-2.0 */
/*
 * What the file system keeps in the journal. This is a stored format: see docs/journal.md.
 *
 * Records name a node by gm_node_id() and an open file by its number, as the kernel does.
 */
#ifndef GM_FS_DAEMON_RECORDS_H
#define GM_FS_DAEMON_RECORDS_H

#include "common/journal.h"

enum gm_fs_record {
	GM_RECORD_TREE = GM_RECORDS_TREE,
	GM_RECORD_NODE,
	GM_RECORD_NAME,
	GM_RECORD_XATTR,
	GM_RECORD_DERIVED,
	GM_RECORD_FILE,
	GM_RECORD_SYS,
	GM_RECORD_SYS_TEXT,
	GM_RECORD_CLIENT,
	GM_RECORD_SET,
	GM_RECORD_TICKET,
	GM_RECORD_SNAPSHOT,
	GM_RECORD_REPLY,
	GM_RECORD_EVENTS,
	GM_RECORD_EVENT_BLOCK,
	GM_RECORD_OPTIONS, /* text with its NUL: a line of name=value for each that was changed */
	GM_RECORD_CONNECTION,
	GM_RECORD_ATTACHMENT,
	GM_RECORD_REQUEST,
	GM_RECORD_ENDING,
	GM_RECORD_PROGRAM,
};

/* The last numbers that were given out. */
struct gm_tree_record {
	uint64_t ino, cookie, order;
};

enum {
	GM_NODE_FIXED = 1 << 0,
	GM_NODE_KEEP_DATA = 1 << 1,
	GM_NODE_PIN = 1 << 2,
	GM_NODE_SHARE_READERS = 1 << 3,
	GM_NODE_TEMPORARY = 1 << 4,
	GM_NODE_TEMP_ROOT = 1 << 5,
	GM_NODE_PROVISIONAL = 1 << 6,
	GM_NODE_CURRENT = 1 << 7, /* a directory that is the newest of its versions */
};

/* A symbolic link's target follows, with its NUL; or a directory's struct gm_dir_record. */
struct gm_node_record {
	uint64_t ino;
	int64_t seconds[3];
	uint32_t nanoseconds[3];
	uint32_t index, uid, gid, mode, nlink, lookups, flags;
	uint16_t device, merge;
	uint32_t height, maker;
	uint16_t alias;
	int16_t priority;
	union {
		struct {
			uint64_t handle, last_size; /* no @handle once the data has been freed */
		};
		struct {
			uint64_t versions, first_unloaded;
		};
		uint64_t payer; /* of a symbolic link */
		uint64_t rdev;
	};
};

/*
 * Where the kernel last saw a directory: the index and alias of that parent, or zeros.
 * @moved: 0, or the low 15 bits of the monotonic second at which the kernel was asked to move it
 * there, with the top bit set
 */
struct gm_dir_record {
	uint32_t parent;
	uint16_t parent_alias, moved;
};

/* The name follows, with its NUL. @order rises with each name that any node is given. */
struct gm_name_record {
	uint64_t parent, node, cookie, order;
	uint32_t payer, reserved;
};

/* The name and its NUL follow, which take @name_size bytes, and then the value. */
struct gm_xattr_record {
	uint64_t node;
	uint32_t payer, name_size;
};

/* The programs that share a --limit on one device. @id is 0 for a program that shares none. */
struct gm_group {
	uint64_t id;
	uint32_t uid, device;
};

#define GM_LABEL_XATTR "label"

/*
 * The value of that attribute. The members from @address on are those of struct gpumem_ioc_label.
 * @charged: what the file counts against @group. @swappable: the program, @pid, leases its files.
 */
struct gm_label {
	struct gm_group group;
	uint64_t charged;
	int32_t pid;
	uint32_t swappable;
	uint64_t address, sequence;
	char allocator[32], reason[96];
};

/* Unless it is outdated, the @count sources follow; 0 stands for one that was given twice. */
struct gm_derived_record {
	uint64_t node, outdated_ns;
	uint32_t payer, count;
};

struct gm_file_record {
	uint64_t node;
	uint32_t number, uid, pid, flags;
	uint32_t errors, failed;
};

/* Where the reader of a file in sys/ is. @poll: the kernel's handle, if it has ever been polled. */
struct gm_sys_record {
	uint64_t base, size, position, last_handle;
	uint64_t event_position, event_seq, poll;
	uint32_t file, flags;
};

enum {
	GM_SYS_HAS_TEXT = 1 << 0,
	GM_SYS_CHARDEV = 1 << 1, /* @poll belongs to the character device */
};

/* A part of that reader's text follows, from @offset on. */
struct gm_sys_text_record {
	uint64_t offset;
	uint32_t file, reserved;
};

/*
 * A control descriptor. A node, or 0, follows for each device: its directory there.
 * If it has asked that deleting kill, a pidfd is kept under the record's slot.
 */
struct gm_client_record {
	uint64_t last_set;
	uint32_t file, keep;
};

/* What GPUMEM_IOC_PROGRAM has said about a control descriptor. */
struct gm_program_record {
	uint64_t group, limit;
	uint32_t file, reserved;
	int32_t priority;
	uint32_t swappable;
};

/* A struct gpumem_ioc_member follows for each member. */
struct gm_set_record {
	uint64_t number;
	uint32_t file, pinned, pid, reserved;
};

struct gm_ticket_record {
	uint8_t secret[16];
	uint64_t handle, issued;
	uint32_t uid, writable;
};

/* The bytes of the page follow. */
struct gm_snapshot_record {
	uint64_t node, offset;
	uint32_t payer, reserved;
};

/* The body of a FUSE reply follows. */
struct gm_reply_record {
	uint64_t request;
	int32_t error;
	uint32_t flags;
};

enum {
	GM_REPLY_CHARDEV = 1 << 0,
	GM_REPLY_HAS_NODES = 1 << 1,
};

struct gm_events_record {
	uint64_t oldest, end, oldest_seq, end_seq;
};

/* The bytes of the ring follow, from @offset on. */
struct gm_event_block_record {
	uint64_t offset;
};

enum {
	GM_CONNECTION_PAUSED = 1 << 0,
	GM_CONNECTION_DEMOTED = 1 << 1, /* a file of this program has been deleted */
};

/* A client of the attach socket. Its descriptors are kept under @key, the socket's SO_COOKIE. */
struct gm_connection_record {
	uint64_t key, last_id;
	uint32_t flags, reserved;
};

enum {
	GM_ATTACHMENT_WRITABLE = 1 << 0,
	GM_ATTACHMENT_LISTED = 1 << 1, /* it has been acquired or leased at some time */
	GM_ATTACHMENT_MAPPED = 1 << 2,
	GM_ATTACHMENT_LEASE = 1 << 3,
	GM_ATTACHMENT_REVOKED = 1 << 4,
	GM_ATTACHMENT_RELEASING = 1 << 5, /* the client has unmapped it, and waits for the answer */
	GM_ATTACHMENT_EXPELLED = 1 << 6, /* the lease of a program, whose file has been deleted */
};

/* As the client has been told, or will be. @usage: a lease's struct gm_wire_record. */
struct gm_attachment_record {
	uint64_t connection, id, handle, version, serial;
	uint32_t flags, usage;
};

enum {
	GM_REQUEST_ANSWERED = 1 << 0,
	GM_REQUEST_CANCELLED = 1 << 1,
	GM_REQUEST_CHECKED =
		1 << 2, /* its files were unchanged, before it changed their versions */
	GM_REQUEST_TRUNCATED = 1 << 3, /* the journal had no room for its items, so it fails */
};

/* A message of include/protocol.h follows: the request, or once it is answered the reply. */
struct gm_request_record {
	uint64_t connection, order, began_ns;
	uint32_t receipt, flags;
};

enum {
	GM_ENDING_ALLOWED = 1 << 0, /* without it, the remover still waits for its reply */
	GM_ENDING_UNLESS_ANSWERED = 1 << 1,
};

/* A struct gm_event_record follows, and a path with its NUL. A pidfd is kept under the slot. */
struct gm_ending_record {
	uint64_t ino, due_ns, grace_ns;
	uint32_t remover, remover_thread, remover_uid, flags, signal, payer;
};

/** gm_record_tail() - what follows the first @head bytes of a record, and its *@size. */
static inline const void *gm_record_tail(struct gm_record record, size_t head, size_t *size)
{
	*size = record.size > head ? record.size - head : 0;
	return (const char *)record.data + head;
}

/** gm_record_text() - the same for a string with its NUL, or NULL if it is not one. */
static inline const char *gm_record_text(struct gm_record record, size_t head)
{
	size_t size;
	const char *text = gm_record_tail(record, head, &size);

	return size && __builtin_memchr(text, 0, size) == text + size - 1 ? text : NULL;
}

/** gm_records_each() - call @restore for each record of @type, until one fails. */
int gm_records_each(struct gm_journal *journal, enum gm_fs_record type,
		    int (*restore)(void *context, struct gm_record record), void *context);

/** GM_RECORD_HEAD() - a record's struct, with zeros for the fields that it lacks. */
#define GM_RECORD_HEAD(type, record)                                                             \
	({                                                                                       \
		struct type head_ = { 0 };                                                       \
		__builtin_memcpy(&head_, (record).data,                                          \
				 (record).size < sizeof(head_) ? (record).size : sizeof(head_)); \
		head_;                                                                           \
	})

/**
 * struct gm_batch - writes that wait to be committed together. Unlike a transaction it takes no
 * lock, so the core can be called meanwhile. Without a @journal its functions do nothing.
 */
struct gm_batch {
	struct gm_journal *journal;
	char *writes;
	size_t size, room;
};

/** struct gm_place - the slot of a record whose size varies, or zeros. */
struct gm_place {
	gm_slot slot;
	uint32_t room;
};

/** gm_batch_fit() - make @place hold @size bytes, and then put the record. Return: 0 or -ENOSPC. */
int gm_batch_fit(struct gm_batch *batch, struct gm_place *place, size_t size);

/** gm_batch_put() - as gm_journal_put(). Return: where the caller puts the @tail_size bytes. */
void *gm_batch_put(struct gm_batch *batch, gm_slot slot, enum gm_fs_record type, const void *data,
		   size_t size, size_t tail_size);

void gm_batch_drop(struct gm_batch *batch, gm_slot slot);
void gm_batch_commit(struct gm_batch *batch);

/**
 * gm_lasting_realloc() - realloc() for a change that has been made and must be recorded. Without
 * memory it ends the daemon, whose successor then goes on from before that change.
 */
void *gm_lasting_realloc(void *data, size_t size);

#endif
