// SPDX-License-Identifier: Apache-2.0
/*
 * Archivers write back every attribute that they can list, and rsync removes those that its source
 * lacks. So whatever can be read from a listed attribute can be set, and removing one is harmless.
 */
#include "fs/tree/control.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "common/size.h"
#include "fs/tree/derived.h"
#include "fs/tree/label.h"
#include "fs/tree/priority.h"
#include "fs/tree/temp.h"

#define HANDLE_DIGITS 16

enum control {
	PIN,
	STATE,
	GENERATION,
	HANDLE,
	PINS,
	SHARE,
	SOURCES,
	START,
	MERGE,
	PRIORITY,
	ADDRESS, /* from here on, only a program's file has them */
	SEQUENCE,
	ALLOCATOR,
	CONTROLS
};

static const struct {
	const char *name;
	bool listed, on_directories;
} controls[CONTROLS] = {
	[PIN] = { "pin", .listed = true, .on_directories = true },
	[STATE] = { "state", .listed = true },
	[GENERATION] = { "generation", .listed = true },
	[HANDLE] = { "handle", .listed = true },
	[PINS] = { .name = "pins" },
	[SHARE] = { "share", .on_directories = true },
	[SOURCES] = { .name = "sources" },
	[START] = { .name = "start" },
	[MERGE] = { "merge", .on_directories = true },
	[PRIORITY] = { "priority", .on_directories = true },
	[ADDRESS] = { "address", .listed = true },
	[SEQUENCE] = { "sequence", .listed = true },
	[ALLOCATOR] = { "allocator", .listed = true },
};

const char *gm_state_name(enum gm_state state)
{
	static const char *const names[] = {
		[GM_RESIDENT] = "resident",
		[GM_PARTIAL] = "partial",
		[GM_SWAPPED] = "swapped",
	};

	return names[state];
}

static const char *share_name(bool readers)
{
	return readers ? "readers" : "writers";
}

/* Return: CONTROLS if @node has none by that name. */
static enum control find(const struct gm_node *node, const char *name)
{
	bool directory = S_ISDIR(node->type) && !node->fixed;

	for (enum control control = 0; control < CONTROLS; control++)
		if (!strcmp(name, controls[control].name) &&
		    (gm_node_is_file(node) || (directory && controls[control].on_directories)))
			return control;
	return CONTROLS;
}

static int format_label(struct gm_node *node, enum control control, char value[GM_CONTROL_MAX])
{
	struct gm_label label;

	gm_label_get(node, &label);
	if (control == ADDRESS && label.address)
		return snprintf(value, GM_CONTROL_MAX, "0x%" PRIx64, label.address);
	if (control == SEQUENCE && label.sequence)
		return snprintf(value, GM_CONTROL_MAX, "%" PRIu64, label.sequence);
	if (control == ALLOCATOR && *label.allocator)
		return snprintf(value, GM_CONTROL_MAX, "%s", label.allocator);
	return -ENODATA;
}

static int format(struct gm_fs *fs, struct gm_node *node, enum control control,
		  char value[GM_CONTROL_MAX])
{
	struct gm_alloc_stat stat = { .pin = node->pin };

	if (gm_node_is_file(node))
		gm_alloc_stat(node->alloc, &stat);

	switch (control) {
	case PIN:
		return snprintf(value, GM_CONTROL_MAX, "%d", stat.pin);
	case STATE:
		return snprintf(value, GM_CONTROL_MAX, "%s", gm_state_name(stat.state));
	case GENERATION:
		return snprintf(value, GM_CONTROL_MAX, "%" PRIu64, stat.generation);
	case HANDLE:
		return snprintf(value, GM_CONTROL_MAX, "%0*" PRIx64, HANDLE_DIGITS, stat.handle);
	case PINS:
		return snprintf(value, GM_CONTROL_MAX, "%u", stat.pins);
	case SHARE:
		return snprintf(value, GM_CONTROL_MAX, "%s", share_name(node->share_readers));
	case PRIORITY:
		return snprintf(value, GM_CONTROL_MAX, "%d", gm_node_priority(node));
	case SOURCES:
		return snprintf(value, GM_CONTROL_MAX, "%d",
				gm_watch_count(&fs->tree.watches, node));
	case START:
		return snprintf(value, GM_CONTROL_MAX, "%" PRIu32, stat.start);
	default:
		return format_label(node, control, value);
	}
}

int gm_control_get(struct gm_fs *fs, struct gm_node *node, const char *name,
		   char value[GM_CONTROL_MAX])
{
	int length;

	gm_tree_lock(&fs->tree);
	length = node->freed ? -ESTALE : format(fs, node, find(node, name), value);
	gm_tree_unlock(&fs->tree);
	return length;
}

static int set_pin(struct gm_op *op, struct gm_fs *fs, struct gm_node *node, const char *text)
{
	bool pin = !strcmp(text, "1");

	if (!pin && strcmp(text, "0") != 0)
		return -EINVAL;
	if (S_ISDIR(node->type)) {
		gm_tree_lock(&fs->tree);
		GM_NODE_SET(&fs->tree, node, pin, pin);
		gm_tree_unlock(&fs->tree);
	} else if (pin) {
		return gm_alloc_pin(op, node->alloc);
	} else {
		gm_alloc_unpin(node->alloc);
	}
	return 0;
}

static int set_state(struct gm_op *op, struct gm_alloc *alloc, const char *text)
{
	if (!strcmp(text, gm_state_name(GM_RESIDENT)))
		return gm_alloc_prefetch(op, alloc);
	if (!strcmp(text, gm_state_name(GM_SWAPPED)))
		return gm_alloc_evict(op, alloc);
	return strcmp(text, gm_state_name(GM_PARTIAL)) != 0 ? -EINVAL : 0;
}

/* Sharing lets readers write through the GPU, so like chmod it is the owner's to decide. */
int gm_control_share(struct gm_fs *fs, struct gm_node *node, uid_t caller, bool readers)
{
	int err = -EPERM;

	gm_tree_lock(&fs->tree);
	if (gm_fs_owns(fs, caller, node)) {
		if (node->share_readers != readers)
			gm_watch_access_changed(&fs->tree.watches, node);
		GM_NODE_SET(&fs->tree, node, share_readers, readers);
		gm_node_touch(&fs->tree, node, GM_CHANGED);
		err = 0;
	}
	gm_tree_unlock(&fs->tree);
	return err;
}

static int set_share(struct gm_fs *fs, struct gm_node *node, uid_t caller, const char *text)
{
	bool readers = !strcmp(text, share_name(true));

	if (!readers && strcmp(text, share_name(false)) != 0)
		return -EINVAL;
	return gm_control_share(fs, node, caller, readers);
}

/* Lowering a priority lets others outrank the file, so that too is the owner's to decide. */
static int set_priority(struct gm_fs *fs, struct gm_node *node, uid_t caller, const char *text)
{
	bool negative = *text == '-';
	int priority, err = -EPERM;
	uint64_t size;

	if (gm_count_parse(text + negative, &size) || size > GM_PRIORITY_MOST)
		return -EINVAL;
	priority = negative ? -(int)size : (int)size;
	gm_tree_lock(&fs->tree);
	if (gm_fs_is_admin(fs, caller) ||
	    (caller == node->uid && (priority <= 0 || priority <= node->priority))) {
		gm_priority_set(&fs->tree, node, priority);
		gm_node_touch(&fs->tree, node, GM_CHANGED);
		err = 0;
	}
	gm_tree_unlock(&fs->tree);
	return err;
}

static int set_merge(struct gm_fs *fs, struct gm_node *node, const char *text)
{
	bool keep = !strcmp(text, "keep");
	int err = -EINVAL;

	gm_tree_lock(&fs->tree);
	if ((keep || !strcmp(text, "delete")) && S_ISDIR(node->type) && !node->temp_root &&
	    gm_temp_root(node)) {
		GM_NODE_SET(&fs->tree, node, dir->merge, keep ? GM_MERGE_KEEP : GM_MERGE_DELETE);
		err = 0;
	}
	gm_tree_unlock(&fs->tree);
	return err;
}

static bool is_handle(const char *text)
{
	return strspn(text, "0123456789abcdefABCDEF") == HANDLE_DIGITS && !text[HANDLE_DIGITS];
}

static bool is_address(const char *text)
{
	const size_t digits = strncmp(text, "0x", 2) ? 0 : strspn(text + 2, "0123456789abcdef");

	return digits && digits <= HANDLE_DIGITS && !text[2 + digits];
}

static int apply(struct gm_op *op, struct gm_fs *fs, struct gm_node *node, uid_t caller,
		 enum control control, const char *text)
{
	uint64_t number;

	switch (control) {
	case PIN:
		return set_pin(op, fs, node, text);
	case STATE:
		return set_state(op, node->alloc, text);
	case GENERATION:
	case SEQUENCE:
		return gm_count_parse(text, &number) ? -EINVAL : 0;
	case ADDRESS:
		return is_address(text) ? 0 : -EINVAL;
	case ALLOCATOR:
		return 0;
	case HANDLE:
		return is_handle(text) ? 0 : -EINVAL;
	case SHARE:
		return set_share(fs, node, caller, text);
	case PRIORITY:
		return set_priority(fs, node, caller, text);
	case MERGE:
		return set_merge(fs, node, text);
	default:
		return -EINVAL;
	}
}

int gm_control_set(struct gm_op *op, struct gm_fs *fs, struct gm_node *node, uid_t caller,
		   const char *name, const char *value, size_t size)
{
	char text[GM_CONTROL_MAX];
	int err;

	if (find(node, name) == SOURCES)
		return gm_derived_set(fs, node, caller, value, size);
	err = gm_value_to_text(text, sizeof(text), value, size);
	if (err)
		return err;
	gm_tree_lock(&fs->tree);
	err = gm_node_open(node);
	gm_tree_unlock(&fs->tree);
	if (err)
		return err;

	op->priority = gm_node_priority(node);
	err = apply(op, fs, node, caller, find(node, name), text);

	gm_tree_lock(&fs->tree);
	gm_node_close(&fs->tree, node);
	gm_tree_unlock(&fs->tree);
	return err;
}

int gm_control_remove(struct gm_fs *fs, struct gm_node *node, uid_t caller, const char *name)
{
	enum control control = find(node, name);

	if (control == SHARE)
		return gm_control_share(fs, node, caller, fs->options->share_readers);
	if (control == PRIORITY)
		return set_priority(fs, node, caller, "0");
	return control == CONTROLS ? -EINVAL : 0;
}

size_t gm_control_list(struct gm_node *node, char *list)
{
	char value[GM_CONTROL_MAX];
	size_t size = 0;

	for (enum control control = 0; control < CONTROLS; control++) {
		if (!controls[control].listed || !gm_node_is_file(node) ||
		    (control >= ADDRESS && format_label(node, control, value) < 0))
			continue;
		if (list)
			stpcpy(stpcpy(list + size, GM_CONTROL_PREFIX), controls[control].name);
		size += sizeof(GM_CONTROL_PREFIX) + strlen(controls[control].name);
	}
	return size;
}
