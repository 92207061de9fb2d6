// SPDX-License-Identifier: Apache-2.0
/*
 * Values written to attributes, and to sys/devN/limit. Each line of the input is NAME=VALUE after
 * two bytes that choose the node and the action. A name that begins with '.' is under user.gpumem.
 */
#include <errno.h>
#include <regex.h>
#include <sys/xattr.h>

#include "fs/tree/control.h"
#include "common/size.h"
#include "fs/sys/sys.h"
#include "fs/tree/derived.h"
#include "fs/tree/xattr.h"
#include "tests/fuzz/daemon.h"

#define MAX_LINES 32
#define SOURCES_TEXT (GM_MAX_SOURCES * sizeof("0123456789abcdef") + 1)

enum action {
	SET,
	CREATE,
	REPLACE,
	REMOVE,
	SET_AS_STRANGER,
	SET_WITH_NEWLINE,
	WRITE_LIMIT,
	ACTIONS
};

struct request {
	struct gm_node *node;
	enum action action;
	const char *name, *value;
	size_t size;
};

#define HANDLE "[0-9a-fA-F]{16}"
#define NOTHING "a^"

/* Everything under user.gpumem., as gpumemfs(8) has it. No folder here is one that can merge. */
static struct control {
	const char *name, *values;
	bool on_folders;
	regex_t compiled;
} controls[] = {
	{ "pin", .values = "^[01]$", .on_folders = true },
	{ "share", .values = "^(readers|writers)$", .on_folders = true },
	{ "priority", .values = "^-?0*(100|[0-9]{1,2})$", .on_folders = true },
	{ "merge", .values = NOTHING, .on_folders = true },
	{ "state", .values = "^(resident|partial|swapped)$" },
	{ "generation", .values = "^[0-9]+$" },
	{ "sequence", .values = "^[0-9]+$" },
	{ "handle", .values = "^" HANDLE "$" },
	{ "sources", .values = "^" HANDLE "( " HANDLE ")*$" },
	{ "address", .values = "^0x[0-9a-f]{1,16}$" },
	{ "allocator", .values = "^" },
	{ "pins", .values = NOTHING },
	{ "start", .values = NOTHING },
};

static bool is_for(const struct request *request, const char *name)
{
	return !strcmp(request->name, name);
}

static struct control *control_of(const struct request *request)
{
	for (size_t i = 0; i < COUNT(controls); i++)
		if (is_for(request, controls[i].name) &&
		    (controls[i].on_folders || S_ISREG(request->node->type)))
			return &controls[i];
	return NULL;
}

static bool is_well_formed(const struct request *request, const char *text)
{
	struct control *control = control_of(request);
	static bool compiled;

	for (size_t i = 0; !compiled && i < COUNT(controls); i++)
		REQUIRE(!regcomp(&controls[i].compiled, controls[i].values, REG_EXTENDED));
	compiled = true;
	if (!control || regexec(&control->compiled, text, 0, NULL, 0))
		return false;
	errno = 0;
	if ((is_for(request, "generation") || is_for(request, "sequence")) &&
	    strtoull(text, NULL, 10) == UINT64_MAX)
		return !errno;
	return true;
}

static int set(const struct request *request, uid_t uid, const char *value, size_t size)
{
	return gm_control_set(&(struct gm_op){ 0 }, daemon_fs(), request->node, uid, request->name,
			      value, size);
}

/* What a well-formed value gives. Handles are random, so no input names a file as a source. */
static bool is_expected(const struct request *request, uid_t uid, const char *text, int err)
{
	if (is_for(request, "share"))
		return err == (uid == DAEMON_OWNER ? 0 : -EPERM);
	if (is_for(request, "priority"))
		return err == (uid == DAEMON_OWNER && strtol(text, NULL, 10) <= 0 ? 0 : -EPERM);
	if (is_for(request, "sources"))
		return err == (uid == DAEMON_OWNER ? -ESTALE : -EPERM);
	return !err || err == -ENOSPC || (is_for(request, "state") && err == -EBUSY);
}

static void check_control(const struct request *request)
{
	static char text[SOURCES_TEXT];
	uid_t uid = request->action == SET_AS_STRANGER ? DAEMON_STRANGER : DAEMON_OWNER;
	size_t room = is_for(request, "sources") ? sizeof(text) : GM_CONTROL_MAX;
	char before[GM_CONTROL_MAX] = "", after[GM_CONTROL_MAX] = "";
	int err, length = gm_control_get(daemon_fs(), request->node, request->name, before);

	if (request->action == REMOVE) {
		err = gm_control_remove(daemon_fs(), request->node, uid, request->name);
		REQUIRE(err == (control_of(request) ? 0 : -EINVAL));
		return;
	}
	err = set(request, uid, request->value, request->size);
	gm_control_get(daemon_fs(), request->node, request->name, after);
	if (gm_value_to_text(text, room, request->value, request->size) ||
	    !is_well_formed(request, text))
		REQUIRE(err == -EINVAL || (err == -E2BIG && request->size >= sizeof(text)));
	else
		REQUIRE(is_expected(request, uid, text, err));

	/* Only these three are stored, and the state may change by itself. */
	if (!err && (is_for(request, "share") || is_for(request, "pin")))
		REQUIRE(!strcmp(after, text));
	else if (!err && is_for(request, "priority"))
		REQUIRE(strtol(after, NULL, 10) == strtol(text, NULL, 10));
	else if (!is_for(request, "state"))
		REQUIRE(!strcmp(after, before));
	/* An archiver writes back what it has read. */
	if (!err && length >= 0)
		REQUIRE(set(request, uid, after, strlen(after)) != -EINVAL);
}

static bool is_listed(const struct gm_node *node, const char *name)
{
	size_t size = gm_xattr_list(node, NULL), found = 0;
	char *list = malloc(size ?: 1);

	REQUIRE(gm_xattr_list(node, list) == size);
	for (size_t at = 0; at < size; at += strlen(list + at) + 1)
		found += !strcmp(list + at, name);
	free(list);
	REQUIRE(found <= 1);
	return found;
}

static void check_stored(const struct request *request)
{
	static const int flags[ACTIONS] = { [CREATE] = XATTR_CREATE, [REPLACE] = XATTR_REPLACE };
	struct gm_tree *tree = &daemon_fs()->tree;
	bool existed = is_listed(request->node, request->name);
	const char *value;
	ssize_t size;
	int err;

	if (request->action == REMOVE)
		err = gm_xattr_remove(tree, request->node, request->name);
	else
		err = gm_xattr_set(tree, request->node, request->name, request->value,
				   request->size, flags[request->action], DAEMON_OWNER);
	if (request->action == CREATE && existed)
		REQUIRE(err == -EEXIST);
	else if ((request->action == REPLACE || request->action == REMOVE) && !existed)
		REQUIRE(err == -ENODATA);
	else
		REQUIRE(!err);

	size = gm_xattr_get(request->node, request->name, &value);
	REQUIRE((size >= 0) == (err ? existed : request->action != REMOVE));
	REQUIRE((size >= 0) == is_listed(request->node, request->name));
	if (!err && size >= 0)
		REQUIRE((size_t)size == request->size && !memcmp(value, request->value, size));
}

static uint64_t read_limit(struct gm_file *file)
{
	char text[32] = "";

	REQUIRE(gm_sys_read(daemon_fs(), file, 0, text, sizeof(text) - 1) > 0);
	return strtoull(text, NULL, 10);
}

static void check_limit(const struct request *request)
{
	static const char *const path[] = { "sys", "dev0", "limit" };
	struct gm_fs *fs = daemon_fs();
	uint64_t memory = fs->devices[0].gpu->memory, before, wanted;
	struct gm_node *node = fs->tree.root;
	char text[GM_MAX_FIELD];
	struct gm_entry *entry;
	struct gm_file *file;
	ssize_t result;

	gm_tree_lock(&fs->tree);
	for (size_t i = 0; i < COUNT(path); i++, node = entry->node)
		REQUIRE(!gm_dir_find(node, path[i], &entry));
	gm_tree_unlock(&fs->tree);
	file = daemon_open(node, fs->uid, O_RDWR);
	before = read_limit(file);
	result = gm_sys_write(&(struct gm_op){ 0 }, fs, file, request->value, request->size);
	if (gm_value_to_text(text, sizeof(text), request->value, request->size) ||
	    gm_size_parse(text, memory, &wanted) || wanted > memory)
		REQUIRE(result == -EINVAL && read_limit(file) == before);
	else
		REQUIRE(result == (ssize_t)request->size && read_limit(file) == wanted);
}

static void run(struct request *request)
{
	if (request->action == WRITE_LIMIT) {
		check_limit(request);
	} else if (*request->name == '.') {
		request->name++;
		check_control(request);
	} else if (!strncmp(request->name, "user.", strlen("user."))) {
		/* The request's handler lets no other name through. */
		gm_tree_lock(&daemon_fs()->tree);
		check_stored(request);
		gm_tree_unlock(&daemon_fs()->tree);
	}
}

static void run_line(struct request *request, struct fuzz_input *input)
{
	const uint8_t *newline = memchr(input->data, '\n', input->size), *equals;
	size_t length = newline ? (size_t)(newline - input->data) : input->size, skipped;
	char *name, *value;

	equals = memchr(input->data, '=', length);
	name = fuzz_string(input->data, equals ? (size_t)(equals - input->data) : length);
	skipped = equals ? (size_t)(equals - input->data) + 1 : length;
	request->size = length - skipped + (newline && request->action == SET_WITH_NEWLINE);
	/* With no NUL after it, so that reading past the end is caught. */
	value = memcpy(malloc(request->size ?: 1), input->data + skipped, request->size);
	request->name = name;
	request->value = value;
	run(request);
	free(value);
	free(name);
	input->data += length + !!newline;
	input->size -= length + !!newline;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	static const size_t sizes[] = { 0, 1000, 2 * DAEMON_GRANULE + 1 };
	struct fuzz_input input = { data, size };
	struct gm_file *files[COUNT(sizes)];
	struct gm_node *folder = daemon_create(0, "folder", S_IFDIR | 0755);

	for (size_t i = 0; i < COUNT(sizes); i++)
		files[i] = daemon_file(0, (char[]){ (char)('a' + i), '\0' }, sizes[i]);
	for (int line = 0; input.size && line < MAX_LINES; line++) {
		size_t which = fuzz_byte(&input) % (COUNT(files) + 1);
		struct request request = {
			.node = which < COUNT(files) ? files[which]->node : folder,
			.action = fuzz_byte(&input) % '0' % ACTIONS,
		};

		run_line(&request, &input);
	}
	for (size_t i = 0; i < COUNT(sizes); i++)
		daemon_check_file(files[i], sizes[i]);
	daemon_reset();
	return 0;
}
