/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The namespace: nodes, and the entries that name them. It knows nothing of FUSE, and leaves
 * permission checks to the kernel.
 *
 * Every function here needs the tree's lock unless it says otherwise. Never hold that lock across a
 * core call that takes a struct gm_op, which may sleep.
 *
 * A file's allocation is freed when its links and opens reach zero. A node with no link is an
 * orphan. It stays for as long as the kernel remembers it, and keeps its last entry, so that a
 * deleted file still has a path.
 */
#ifndef GM_FS_TREE_NODE_H
#define GM_FS_TREE_NODE_H

#include <bsd/sys/tree.h>
#include <sys/queue.h>
#include <sys/stat.h>

#include "core/core.h"
#include "fs/daemon/events.h"
#include "fs/daemon/quota.h"
#include "fs/daemon/task.h"
#include "fs/tree/watch.h"

#define GM_NO_DEVICE UINT16_MAX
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
 * @refs: the kernel's lookups, and the daemon's own references
 * @opens: users of the allocation, each of which also keeps the node
 * @fixed: the root, or part of sys/: users cannot change it or what it lists
 * @freed: the allocation has gone, and @last_size has taken its place
 * @keep_data: keep the allocation until the kernel forgets the node; see gm_reply_status()
 * @pin: of a directory: what is created in it starts pinned
 * @temporary: it was made in a control descriptor's directory, or is one (@temp_root); see temp.h
 *
 * @type, @device and @fixed never change, nor does the union while the node is open. They can be
 * read without the lock.
 */
struct gm_node {
	uint64_t ino;
	uint64_t refs;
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
	uint16_t type, permissions; /* the two halves of st_mode */
	uint16_t device;
	_Atomic int16_t priority; /* see priority.h */
	bool fixed;
	bool freed : 1, keep_data : 1, pin : 1, share_readers : 1, temporary : 1, temp_root : 1;
};

struct gm_xattr {
	struct gm_xattr *next;
	uid_t payer;
	uint32_t name_size, value_size;
	char text[]; /* the name, its NUL, then the value */
};

struct gm_symlink {
	uid_t payer;
	char target[];
};

/* Packed, so that an entry with a name of up to 11 bytes fits a smaller chunk of the heap. */
#pragma pack(push, 4)
/** struct gm_entry - a name. @cookie is its place in a listing, and never changes. */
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
};

struct gm_dir {
	RB_HEAD(gm_names, gm_entry) names;
	RB_HEAD(gm_cookies, gm_entry) cookies;
	uint64_t last_cookie;
	uint32_t count;
	uint32_t height; /* at least the number of levels of directories below */
	struct gm_versions *versions; /* NULL if it has had no part in a merge */
	enum gm_merge_mode merge;
	pid_t maker; /* of a control descriptor's directory: the process that it is named after */
	/* For fs/fuse/alias.h: the parent that the kernel last saw, and until when it may retry. */
	uint64_t seen_under, retry_ns;
	uint8_t alias;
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
	struct gm_task invalidator;
	struct gm_watches watches;
	uint64_t last_ino;
	uint64_t entries, max_entries;
	uint64_t peak_entries; /* since the heap was last trimmed */
	size_t text_bytes;
};

/** struct gm_node_spec - what to create. The union's member follows from @mode and @fixed. */
struct gm_node_spec {
	mode_t mode;
	uid_t uid;
	gid_t gid;
	bool fixed, temp_root;
	union {
		const char *target;
		dev_t rdev;
		const struct gm_sys_file *sys;
	};
};

/** gm_tree_init() - make a tree of just the root, with no limit on entries. No lock is needed. */
int gm_tree_init(struct gm_tree *tree, struct gm_core *core, struct gm_events *events,
		 struct gm_quotas *quotas, uid_t uid, gid_t gid);

/** gm_tree_destroy() - free every node, whoever refers to it. No lock is needed. */
void gm_tree_destroy(struct gm_tree *tree);

static inline void gm_tree_lock(struct gm_tree *tree)
{
	gm_mutex_lock(&tree->lock);
}

static inline void gm_tree_unlock(struct gm_tree *tree)
{
	gm_mutex_unlock(&tree->lock);
}

/**
 * gm_tree_charge() - count the bytes of an xattr or a symbolic link against the mount and @payer.
 *
 * Return: 0, -ENOSPC, -EDQUOT or -ENOMEM.
 */
int gm_tree_charge(struct gm_tree *tree, uid_t payer, size_t bytes);

/** gm_tree_drop_xattr() - free the attribute that @link points to, and refund its bytes. */
void gm_tree_drop_xattr(struct gm_tree *tree, struct gm_xattr **link);

/* Nodes */

/** gm_node_is_file() - whether it is a user's regular file, with an allocation unless freed. */
static inline bool gm_node_is_file(const struct gm_node *node)
{
	return S_ISREG(node->type) && !node->fixed;
}

/**
 * gm_node_create() - make a node called @name, on @parent's device and with its defaults.
 * Call it without the lock. The caller gets a reference and an open, so that nothing is lost if
 * the name is removed at once. A file with no @name is called by its handle.
 *
 * Return: 0, -ENOMEM, or an error of gm_dir_link().
 */
int gm_node_create(struct gm_op *op, struct gm_tree *tree, struct gm_node *parent, const char *name,
		   const struct gm_node_spec *spec, struct gm_node **node);

/** gm_node_find() - the file with this handle, deleted or not, or NULL. */
struct gm_node *gm_node_find(struct gm_tree *tree, uint64_t handle);

/** gm_node_put() - drop @count references. With none, a deleted node is freed. */
void gm_node_put(struct gm_tree *tree, struct gm_node *node, uint64_t count);

/** gm_node_open() - keep the node and its allocation. Return: 0, or -ESTALE if that has gone. */
int gm_node_open(struct gm_node *node);
void gm_node_close(struct gm_tree *tree, struct gm_node *node);

/** gm_node_event() - the part of an event that describes a file. */
struct gm_event_record gm_node_event(const struct gm_node *node);

/** gm_node_record_event() - if @node is a file, add an event for it. @pid: who acted, or 0. */
void gm_node_record_event(struct gm_tree *tree, enum gm_act act, const struct gm_node *node,
			  pid_t pid);

/** gm_node_touch() - set times to now. @times: GM_ACCESSED, GM_CHANGED, GM_MODIFIED or several. */
void gm_node_touch(struct gm_node *node, unsigned int times);
void gm_node_set_time(struct gm_node *node, enum gm_time which, struct timespec time);

/** gm_node_drop_setid() - clear set-ID bits, as a write does. Return: whether there were any. */
bool gm_node_drop_setid(struct gm_node *node);

/** gm_node_stat() - fill in @st. Return: whether the kernel may cache it (not while attached). */
bool gm_node_stat(const struct gm_node *node, struct stat *st);

/**
 * gm_node_path() - one of the node's paths, or its last if it is deleted, relative to its devN.
 * @size: at least 4. A path that does not fit loses its front, and begins with "...".
 *
 * Return: the path, which lies somewhere in @buffer.
 */
const char *gm_node_path(const struct gm_node *node, char *buffer, size_t size);

/* Directories */

static inline struct gm_node *gm_dir_parent(const struct gm_node *dir)
{
	return dir->names ? dir->names->parent : NULL;
}

/** gm_dir_find() - Return: 0, -ENOENT, -ENOTDIR or -ENAMETOOLONG. */
int gm_dir_find(const struct gm_node *dir, const char *name, struct gm_entry **entry);

/**
 * gm_dir_seek() - the entry that a listing shows after @cookie, or first if that is UINT64_MAX.
 * Listings run from new to old, so one that is under way never meets what is added meanwhile.
 */
struct gm_entry *gm_dir_seek(const struct gm_node *dir, uint64_t cookie);
struct gm_entry *gm_dir_next(struct gm_entry *entry);

/**
 * gm_dir_link() - give a name to a new node, or another to a node that is not a directory.
 *
 * Return: 0, -EEXIST, -ENOENT if either is deleted, -EXDEV, -EMLINK, -ENAMETOOLONG (also past
 * GM_MAX_DEPTH), -ENOSPC past the limit on entries, -EDQUOT past @payer's, or -ENOMEM.
 */
int gm_dir_link(struct gm_tree *tree, struct gm_node *dir, const char *name, struct gm_node *node,
		uid_t payer);

/** gm_dir_unlink() - remove a name. Return: 0, or -ENOTEMPTY. */
int gm_dir_unlink(struct gm_tree *tree, struct gm_entry *entry);

/** gm_dir_transfer() - move an entry to @dir, which is as deep as its own and lacks the name. */
void gm_dir_transfer(struct gm_tree *tree, struct gm_entry *entry, struct gm_node *dir);

/** gm_dir_prepare_succession() - allocate what gm_dir_succeed() needs. Return: 0 or -ENOMEM. */
int gm_dir_prepare_succession(struct gm_node *old);

/** gm_dir_succeed() - make @dir the current version of @old, with its owner and mode. */
void gm_dir_succeed(struct gm_node *dir, struct gm_node *old);

/** gm_dir_current() - the directory that has replaced @dir in a merge, or else @dir itself. */
struct gm_node *gm_dir_current(struct gm_node *dir);

/** gm_dir_has_versions() - whether the kernel may reach the same entries through another node. */
static inline bool gm_dir_has_versions(const struct gm_node *node)
{
	return S_ISDIR(node->type) && node->dir->versions && node->dir->versions->count > 1;
}

/** gm_dir_rename() - as renameat2(), with RENAME_NOREPLACE or RENAME_EXCHANGE. */
int gm_dir_rename(struct gm_tree *tree, struct gm_entry *from, struct gm_node *dir,
		  const char *name, unsigned int flags);

#endif
