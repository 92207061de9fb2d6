// SPDX-License-Identifier: Apache-2.0
/* A control descriptor's life, and the ioctls about its temporaries. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/param.h>

#include "core/restart.h"
#include "fs/daemon/peer.h"
#include "fs/daemon/process.h"
#include "fs/ioctl/ioctl.h"
#include "fs/tree/priority.h"
#include "fs/tree/reaper.h"
#include "fs/tree/temp.h"

#define CREATE_TRIES 3 /* a shell may remove the directory under us */

struct gm_client *gm_client_new(const struct gm_fs *fs, const struct gm_file *file)
{
	struct gm_client *client;

	client = calloc(1, sizeof(*client) + fs->device_count * sizeof(struct gm_node *));
	if (!client)
		return NULL;
	client->file = file;
	gm_mutex_init(&client->lock, GM_RANK_CLIENT);
	return client;
}

/* This takes over the reference to @peer, which may be NULL. */
static void set_remover(struct gm_fs *fs, struct gm_client *client, struct gm_peer *peer)
{
	if (client->remover)
		client->remover->kill_requests--;
	gm_peer_put(fs, client->remover);
	client->remover = peer;
	if (peer)
		peer->kill_requests++;
}

int gm_ioctl_delete_kills(struct gm_ioctl_call *call)
{
	pid_t pid = gm_process_of(call->caller.thread);
	struct gm_peer *peer = NULL;
	int err;

	gm_mutex_lock(&call->client->lock);
	gm_tree_lock(&call->fs->tree);
	err = gm_client_prepare(call->fs, call->client) ?:
		      gm_peer_get(call->fs, pid, call->caller.uid, &peer);
	if (peer) {
		set_remover(call->fs, call->client, peer);
		err = gm_peer_keep(call->fs, peer, call->client->slot);
		gm_client_save(call->fs, call->client);
	}
	gm_tree_unlock(&call->fs->tree);
	gm_mutex_unlock(&call->client->lock);
	return err || peer ? err : -ESRCH;
}

static int restore(void *context, struct gm_record record)
{
	const struct gm_client_record saved = GM_RECORD_HEAD(gm_client_record, record);
	struct gm_fs *fs = context;
	struct gm_client *client = gm_client_find(fs, saved.file);
	struct gm_peer *peer;
	size_t size;
	const uint64_t *roots = gm_record_tail(record, sizeof(saved), &size);
	int err;

	if (!client || client->slot || size != fs->device_count * sizeof(*roots))
		return -EUCLEAN;
	client->slot = record.slot;
	client->last_set = saved.last_set;
	client->keep = saved.keep;
	gm_tree_lock(&fs->tree);
	for (unsigned int i = 0; i < fs->device_count; i++) {
		struct gm_node *root = gm_node_get(&fs->tree, roots[i]);

		if (root && S_ISDIR(root->type) && root->device == i) {
			client->roots[i] = root;
			root->refs++;
		}
	}
	err = gm_peer_restore(fs, record.slot, client->file->uid, &peer);
	set_remover(fs, client, peer);
	gm_tree_unlock(&fs->tree);
	return err;
}

int gm_clients_restore(struct gm_fs *fs)
{
	struct gm_file *file;

	LIST_FOREACH(file, &fs->files, link) {
		if (file->client && gm_fs_is_admin(fs, file->uid)) {
			gm_core_claim_reserves(fs->core, file->number, file->client);
			file->client->has_reserves = true;
		}
	}
	return gm_records_each(fs->supervision.journal, GM_RECORD_CLIENT, restore, fs) ?:
		       gm_sets_restore(fs)					       ?:
		       gm_programs_restore(fs);
}

void gm_client_stop_killing(struct gm_fs *fs, struct gm_client *client)
{
	gm_tree_lock(&fs->tree);
	if (client->remover)
		gm_peer_drop(fs, client->slot);
	set_remover(fs, client, NULL);
	gm_tree_unlock(&fs->tree);
}

void gm_client_free(struct gm_fs *fs, struct gm_client *client)
{
	gm_client_stop_killing(fs, client);
	gm_tree_lock(&fs->tree);
	gm_batch_drop(&fs->tree.batch, client->program_slot);
	gm_tree_unlock(&fs->tree);
	gm_client_end_sets(fs, client);
	for (unsigned int i = 0; client->has_reserves && i < fs->device_count; i++)
		gm_device_end_reserves(fs->devices[i].core, client);
	for (unsigned int i = 0; i < fs->device_count; i++)
		if (client->roots[i])
			gm_temp_put_root(fs, client->roots[i], client->keep);
	if (client->slot)
		gm_journal_unset(fs->tree.batch.journal, client->slot);
	free(client);
}

/* An ioctl creates this file, so we check permissions. @wanted: S_IWOTH, S_IXOTH or both. */
static bool permits(const struct gm_ioctl_call *call, const struct gm_node *dir, mode_t wanted)
{
	const struct gm_caller *caller = &call->caller;
	bool as_group, as_other;
	struct stat st;

	gm_tree_lock(&call->fs->tree);
	gm_node_stat(dir, &st);
	gm_tree_unlock(&call->fs->tree);
	if (!caller->uid || caller->uid == st.st_uid)
		return !caller->uid || (st.st_mode >> 6 & wanted) == wanted;

	as_group = (st.st_mode >> 3 & wanted) == wanted;
	as_other = (st.st_mode & wanted) == wanted;
	if (as_group == as_other)
		return as_other;
	return caller->gid == st.st_gid || gm_process_in_group(caller->thread, st.st_gid) ?
		       as_group :
		       as_other;
}

/* Return: a new reference to the descriptor's directory on @device, or NULL. */
static struct gm_node *find_root(const struct gm_ioctl_call *call, unsigned int device)
{
	struct gm_node **root = &call->client->roots[device];
	struct gm_tree *tree = &call->fs->tree;

	gm_assert_held(&call->client->lock);
	gm_tree_lock(tree);
	if (*root && gm_temp_root(*root)) {
		(*root)->refs++;
	} else if (*root) {
		gm_node_put(tree, *root, 1);
		*root = NULL;
	}
	gm_tree_unlock(tree);
	return *root;
}

static void put(const struct gm_ioctl_call *call, struct gm_node *node)
{
	gm_tree_lock(&call->fs->tree);
	gm_node_put(&call->fs->tree, node, 1);
	gm_tree_unlock(&call->fs->tree);
}

/* As find_root(), but make the directory if there is none, or if it was removed or renamed. */
static int get_root(const struct gm_ioctl_call *call, unsigned int device, struct gm_node **root)
{
	struct gm_client *client = call->client;
	struct gm_fs *fs = call->fs;
	int err = 0;

	if (!permits(call, fs->tree.root, S_IXOTH) ||
	    !permits(call, fs->devices[device].dir, S_IWOTH | S_IXOTH))
		return -EACCES;
	gm_mutex_lock(&client->lock);
	while (!err && !(*root = find_root(call, device))) {
		err = gm_client_prepare(fs, client) ?:
			      gm_temp_make_root(fs, device, &call->caller, &client->roots[device]);
		if (err)
			break;
		gm_tree_lock(&fs->tree);
		GM_NODE_SET(&fs->tree, client->roots[device], provisional, false);
		if (client->program.priority)
			GM_NODE_SET(&fs->tree, client->roots[device], priority,
				    (int16_t)client->program.priority);
		gm_client_save(fs, client);
		gm_tree_unlock(&fs->tree);
	}
	gm_mutex_unlock(&client->lock);
	return err;
}

/* On success the node has a reference and an open, and @root a reference. */
static int create(const struct gm_ioctl_call *call, struct gm_node **root, struct gm_node **node)
{
	const struct gm_node_spec spec = {
		.mode = S_IFREG | (call->alloc->mode ? call->alloc->mode : 0600),
		.uid = call->caller.uid,
		.gid = call->caller.gid,
		.provisional = true,
	};
	int err = -ENOENT;

	for (int tries = 0; err == -ENOENT && tries < CREATE_TRIES; tries++) {
		err = get_root(call, call->alloc->device, root);
		if (err)
			break;
		err = gm_node_create(call->op, &call->fs->tree, *root, NULL, &spec, node);
		if (err)
			put(call, *root);
	}
	return err;
}

static int give_size(const struct gm_ioctl_call *call, struct gm_alloc *alloc, uint64_t size)
{
	struct gpumem_ioc_alloc *request = call->alloc;
	struct gm_alloc_stat stat;
	int err = 0;

	if (request->start)
		err = gm_alloc_set_start(call->op, alloc, (uint32_t)request->start);
	if (!err)
		err = gm_alloc_resize(call->op, alloc, size, false);
	if (err)
		return err;
	gm_alloc_stat(alloc, &stat);
	request->handle = stat.handle;
	request->generation = stat.generation;
	request->granted = stat.granted;
	return 0;
}

static int make(const struct gm_ioctl_call *call, uint64_t size, uint64_t charge)
{
	struct gm_tree *tree = &call->fs->tree;
	struct gm_node *root, *node;
	int err = create(call, &root, &node);

	if (err)
		return err;
	call->op->priority = gm_node_priority(node);
	/* It is charged first, so that a request past the limit evicts nobody. */
	err = gm_program_charge(call, root, node, charge) ?: give_size(call, node->alloc, size);
	if (!err && gm_program_is_paused(call->fs, root))
		gm_alloc_evict(call->op, node->alloc);

	gm_tree_lock(tree);
	if (err)
		gm_temp_release(tree, root, node);
	GM_NODE_SET(tree, node, provisional, false);
	gm_ioctl_done(call, err);
	gm_node_close(tree, node);
	gm_node_put(tree, node, 1);
	gm_node_put(tree, root, 1);
	gm_tree_unlock(tree);
	return err;
}

int gm_ioctl_alloc(struct gm_ioctl_call *call)
{
	const struct gpumem_ioc_alloc *request = call->alloc;
	const uint64_t granule = call->fs->devices[request->device].config.granularity;
	int64_t size;

	if (request->mode & ~ACCESSPERMS || request->start >= granule)
		return -EINVAL;
	if (__builtin_mul_overflow(request->count, request->size, &size))
		return -EOVERFLOW;
	return make(call, (uint64_t)size, roundup((uint64_t)size + request->start, granule));
}

int gm_ioctl_release(struct gm_ioctl_call *call)
{
	struct gm_tree *tree = &call->fs->tree;
	struct gm_node *node = call->node;
	int err = -ENOENT;

	gm_mutex_lock(&call->client->lock);
	gm_tree_lock(tree);
	gm_program_refund(call);
	if (node->nlink)
		err = gm_temp_release(tree, call->client->roots[node->device], node);
	gm_ioctl_done(call, err);
	gm_tree_unlock(tree);
	gm_mutex_unlock(&call->client->lock);
	return err;
}

static bool in_scope(const struct gm_ioctl_call *call, unsigned int device)
{
	return call->scope->device == device || call->scope->device == GPUMEM_IOC_ALL_DEVICES;
}

int gm_ioctl_release_all(struct gm_ioctl_call *call)
{
	call->scope->count = 0;
	for (unsigned int i = 0; i < call->fs->device_count; i++) {
		struct gm_node *root;

		gm_mutex_lock(&call->client->lock);
		root = in_scope(call, i) ? find_root(call, i) : NULL;
		gm_mutex_unlock(&call->client->lock);
		if (!root)
			continue;
		call->scope->count += gm_temp_empty(&call->fs->tree, root);
		put(call, root);
	}
	return 0;
}

int gm_ioctl_directory(struct gm_ioctl_call *call)
{
	struct gpumem_ioc_directory *directory = call->directory;
	struct gm_node *root;
	int err = get_root(call, directory->device, &root);

	if (err)
		return err;
	gm_mutex_lock(&call->client->lock);
	gm_tree_lock(&call->fs->tree);
	if (directory->flags & GPUMEM_IOC_KEEP) {
		call->client->keep = true;
		gm_client_save(call->fs, call->client);
	}
	snprintf(directory->name, sizeof(directory->name), "%s", root->names->name);
	gm_node_put(&call->fs->tree, root, 1);
	gm_tree_unlock(&call->fs->tree);
	gm_mutex_unlock(&call->client->lock);
	return 0;
}

/* All under the tree's lock, so that no rename comes between the check and the change. */
int gm_ioctl_finalize(struct gm_ioctl_call *call)
{
	const struct gpumem_ioc_file *request = call->request;
	struct gm_node *node;
	int err;

	gm_tree_lock(&call->fs->tree);
	err = gm_ioctl_find(call, request->handle, request->generation, &node);
	if (!err && (node->nlink > 1 || !gm_temp_root(node)))
		err = -EPERM;
	/* A failure means that it was just swept or resized, and a second lookup tells which. */
	if (!err && gm_alloc_finalize(node->alloc, request->generation, true))
		err = gm_ioctl_find(call, request->handle, request->generation, &node);
	gm_tree_unlock(&call->fs->tree);
	return err == -ENOENT ? 0 : err;
}

int gm_ioctl_is_finalized(struct gm_ioctl_call *call)
{
	struct gpumem_ioc_file *request = call->request;
	struct gm_alloc_stat stat = { .finalized = true };
	struct gm_node *node;
	int err;

	gm_tree_lock(&call->fs->tree);
	err = gm_ioctl_find(call, request->handle, request->generation, &node);
	if (!err)
		gm_alloc_stat(node->alloc, &stat);
	gm_tree_unlock(&call->fs->tree);
	if (err == -EACCES)
		return err;
	request->value = stat.finalized;
	return 0;
}

int gm_ioctl_sweep(struct gm_ioctl_call *call)
{
	call->scope->count = 0;
	for (unsigned int i = 0; i < call->fs->device_count; i++)
		if (in_scope(call, i))
			call->scope->count += gm_device_sweep(call->fs->devices[i].core);
	gm_reaper_flush(call->fs->reaper);
	return 0;
}
