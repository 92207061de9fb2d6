/* SPDX-License-Identifier: Apache-2.0 */
/* The namespace's structures. node.h and dir.h have the functions that change them. */
#ifndef GM_FS_TREE_TYPES_H
#define GM_FS_TREE_TYPES_H

#include <bsd/sys/tree.h>
#include <sys/queue.h>
#include <sys/stat.h>

#include "core/core.h"
#include "fs/daemon/events.h"
#include "fs/daemon/quota.h"
#include "fs/daemon/records.h"
#include "fs/daemon/table.h"
#include "fs/daemon/task.h"
#include "fs/tree/watch.h"

#define GM_ALIAS_RETRY_SECONDS 1
/* The kernel's number for a node has gm_dir.alias in the bits from here up. */
#define GM_ALIAS_SHIFT 56
#define GM_ID_MASK (((uint64_t)1 << GM_ALIAS_SHIFT) - 1)
#define GM_NO_DEVICE 0x7fff
#define GM_MAX_DEPTH 4096u /* of directories below the root */
#define GM_MAX_LINKS 65000u /* to one file */
#define GM_FIRST_COOKIE 3 /* lower ones stand for the start, "." and ".." */

enum gm_time {
	GM_ATIME,
	GM_MTIME,
	GM_CTIME,
	GM_TIMES
};

#define GM_ACCESSED (1u << GM_ATIME)
#define GM_CHANGED (1u << GM_CTIME)
#define GM_MODIFIED (1u << GM_MTIME | GM_CHANGED)

/**
 * struct gm_node - an inode. There may be millions, so it is packed with care.
 * @lookups: the kernel's references
 * @refs: the daemon's own
 * @opens: users of the allocation, each of which also keeps the node
 * @fixed: the root, or part of sys/: users cannot change it or what it lists
 * @freed: the allocation has gone, and @last_size has taken its place
 * @keep_data: keep the allocation until the kernel forgets the node; see gm_reply_status()
 * @pin: of a directory: what is created in it starts pinned
 * @temporary: it was made in a control descriptor's directory, or is one (@temp_root); see temp.h
 * @provisional: its maker has not been answered yet, so a restart removes it
 * @changed: it is in gm_tree.changed
 * @lasting: there only if the tree has a journal
 *
 * @index, @type, @device and @fixed never change, nor does the union while the node is open. They
 * can be read without the lock.
 */
struct gm_node {
	uint64_t ino;
	uint32_t lookups, refs;
	struct gm_entry *names; /* NULL only for the root */
	struct gm_xattr *xattrs;
	union {
		struct gm_alloc *alloc;
		uint64_t last_size;
		struct gm_dir *dir;
		struct gm_symlink *symlink;
		dev_t rdev;
		const struct gm_sys_file *sys;
	};
	int64_t seconds[GM_TIMES];
	uint32_t nanoseconds[GM_TIMES];
	uid_t uid;
	gid_t gid;
	uint32_t nlink, opens;
	uint32_t index; /* in gm_tree.nodes */
	uint16_t type, permissions; /* the two halves of st_mode */
	uint16_t device : 15, fixed : 1;
	_Atomic int8_t priority; /* see priority.h */
	bool freed : 1, keep_data : 1, pin : 1, share_readers : 1, temporary : 1, temp_root : 1;
	bool provisional : 1, changed : 1;
	struct gm_node_lasting {
		uint64_t handle;
		gm_slot slot;
	} lasting[];
};

struct gm_xattr {
	struct gm_xattr *next;
	uid_t payer;
	uint32_t name_size, value_size;
	gm_slot slot;
	char text[]; /* the name, its NUL, then the value */
};

struct gm_symlink {
	uid_t payer;
	char target[];
};

/* Packed, so that an entry with a name of up to 11 bytes fits a smaller chunk of the heap. */
#pragma pack(push, 4)
/**
 * struct gm_entry - a name. @cookie is its place in a listing, and never changes. With a
 * journal, its slot there follows the name.
 */
struct gm_entry {
	union {
		RB_ENTRY(gm_entry) by_name;
		LIST_ENTRY(gm_entry) orphans; /* once it is the last name of a deleted node */
	};
	RB_ENTRY(gm_entry) by_cookie;
	uint64_t cookie;
	struct gm_node *parent, *node;
	struct gm_entry *next; /* the node's next name */
	uid_t payer; /* who made it, and has it counted against their quota */
	char name[];
};
#pragma pack(pop)

/* What exchanging a temporary directory for another does; see merge.h. */
enum gm_merge_mode {
	GM_MERGE_NONE,
	GM_MERGE_KEEP,
	GM_MERGE_DELETE,
};

/**
 * struct gm_versions - shared by the directories that have replaced one another in merges.
 * @current: the newest, or NULL once that has been freed
 * @first_unloaded: in @current, the lowest cookie of an entry that did not come with the load
 * @count: how many of them have not been freed
 */
struct gm_versions {
	struct gm_node *current;
	uint64_t first_unloaded, count;
	uint64_t id; /* in the journal */
};

struct gm_dir {
	RB_HEAD(gm_names, gm_entry) names;
	RB_HEAD(gm_cookies, gm_entry) cookies;
	uint32_t count;
	uint32_t height; /* at least the number of levels of directories below */
	struct gm_versions *versions; /* NULL if it has had no part in a merge */
	enum gm_merge_mode merge;
	pid_t maker; /* of a control descriptor's directory: the process that it is named after */
	/* For fs/fuse/alias.h: the parent that the kernel last saw, and until when it may retry. */
	uint64_t seen_under, retry_ns; /* @seen_under has only the index and the alias */
	uint8_t alias;
};

/** struct gm_stale_name - a name that the kernel may have under the directory numbered @dir. */
struct gm_stale_name {
	SLIST_ENTRY(gm_stale_name) link;
	uint64_t dir;
	char name[];
};

struct gm_tree {
	struct gm_mutex lock;
	/*
	 * Held as well to change a path, so that the core's callbacks can read one with it alone.
	 */
	struct gm_mutex paths;
	struct gm_core *core;
	struct gm_events *events;
	struct gm_quotas *quotas;
	RB_HEAD(gm_holders, gm_holder) holders;
	struct gm_node *root;
	LIST_HEAD(, gm_entry) orphans, still_cached; /* each orphan is on one; see invalidate.h */
	SLIST_HEAD(, gm_stale_name) stale_names;
	struct gm_task invalidator;
	struct gm_watches watches;
	struct gm_table nodes;
	struct gm_tree_record last, last_saved;
	gm_slot slot;
	struct gm_batch batch; /* what gm_tree_unlock() is to commit, along with @changed */
	struct gm_node **changed;
	size_t changed_count, changed_room;
	struct gm_group_tally *groups; /* see label.h */
	void (*refund)(struct gm_tree *tree,
		       struct gm_node *node); /* once a label has charged one */
	uint64_t entries, max_entries;
	uint64_t peak_entries; /* since the heap was last trimmed */
	size_t text_bytes;
};

/** gm_node_is_file() - whether it is a user's regular file, with an allocation unless freed. */
static inline bool gm_node_is_file(const struct gm_node *node)
{
	return S_ISREG(node->type) && !node->fixed;
}

/**
 * gm_node_id() - the kernel's number for a node: its index, and enough of st_ino to tell it from
 * others that have had that index. The root's is 1.
 */
static inline uint64_t gm_node_id(const struct gm_node *node)
{
	return ((node->ino - 1) << 32 | node->index) & GM_ID_MASK;
}

/** gm_node_get() - the node with this number, or NULL. One that is referred to needs no lock. */
static inline struct gm_node *gm_node_get(const struct gm_tree *tree, uint64_t id)
{
	struct gm_node *node = gm_table_get(&tree->nodes, (uint32_t)id);

	return node && gm_node_id(node) == (id & GM_ID_MASK) ? node : NULL;
}

#endif
