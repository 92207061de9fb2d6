// SPDX-License-Identifier: Apache-2.0
/* Writes to sys/options, with ';' between, on a daemon that has files. */
#include <errno.h>

#include "fs/daemon/settings.h"
#include "fs/sys/sys.h"
#include "tests/fuzz/daemon.h"

#define MAX_WRITES 16

static char *listing(void)
{
	size_t size;
	char *text;
	FILE *out = open_memstream(&text, &size);

	gm_settings_print(daemon_fs(), out);
	REQUIRE(!fclose(out));
	return text;
}

static void change(const char *text)
{
	REQUIRE(!gm_settings_change(&(struct gm_op){ 0 }, daemon_fs(), text));
}

static struct gm_file *open_options(void)
{
	struct gm_fs *fs = daemon_fs();
	struct gm_entry *entry;

	gm_tree_lock(&fs->tree);
	REQUIRE(!gm_dir_find(fs->tree.root, "sys", &entry) &&
		!gm_dir_find(entry->node, "options", &entry));
	gm_tree_unlock(&fs->tree);
	return daemon_open(entry->node, fs->uid, O_RDWR);
}

static void check_write(struct gm_file *file, const char *data, size_t size)
{
	char *before = listing(), *after;
	ssize_t result = gm_sys_write(&(struct gm_op){ 0 }, daemon_fs(), file, data, size);

	after = listing();
	REQUIRE(result == (ssize_t)size || (result == -EINVAL && !strcmp(before, after)));
	free(before);
	free(after);
}

/* Write every live value of @original back, so that each input starts alike. */
static void restore(const char *original)
{
	static const char *const live[] = { "swap_warm", "swap",      "headroom", "wait",
					    "linger",	 "delete",    "recall",	  "turn",
					    "policy",	 "user_size", "user_hold" };
	char *now = listing(), key[32], text[128];

	for (const char *at = now; (at = strstr(at, "\nuser_")); at++) {
		snprintf(text, sizeof(text), "%.*s=default", (int)strcspn(at + 1, " "), at + 1);
		if (strchr(text, '.'))
			change(text);
	}
	free(now);
	for (size_t i = 0; i < COUNT(live); i++) {
		int length = snprintf(key, sizeof(key), "\n%s ", live[i]);
		const char *value = strstr(original, key);

		REQUIRE(value);
		value += length;
		snprintf(text, sizeof(text), "%s=%.*s", live[i], (int)strcspn(value, "\n"), value);
		change(text);
	}
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	struct gm_file *file = daemon_file(0, "a", 2 * DAEMON_GRANULE), *options = open_options();
	char *original = listing(), *text = fuzz_string(data, size), *rest = text, *restored;

	/* A large swap_warm= would really take that much memory. */
	if (!strstr(text, "swap_warm") || !strstr(text, "swap=")) {
		for (int i = 0; rest && i < MAX_WRITES; i++) {
			const char *one = strsep(&rest, ";");

			check_write(options, one, strlen(one));
		}
	}
	restore(original);
	restored = listing();
	REQUIRE(!strcmp(original, restored));
	daemon_check_file(file, 2 * DAEMON_GRANULE);
	free(restored);
	free(original);
	free(text);
	daemon_reset();
	return 0;
}
