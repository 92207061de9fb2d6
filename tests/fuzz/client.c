// SPDX-License-Identifier: Apache-2.0
/*
 * What the library reads: the input stands in for sys/dev0/stats, and for /proc/self/mountinfo.
 * Link its objects with --wrap=fopen and --wrap=gm_fd_open.
 */
#include <sys/mman.h>
#include <sys/sysmacros.h>

#include "lib/internal.h"
#include "tests/fuzz/fuzz.h"

/* NOLINTBEGIN(bugprone-reserved-identifier) */
FILE *__real_fopen(const char *path, const char *mode);
FILE *__wrap_fopen(const char *path, const char *mode);
int __real_gm_fd_open(struct gm_fd *fd, const char *path, int flags, mode_t mode);
int __wrap_gm_fd_open(struct gm_fd *fd, const char *path, int flags, mode_t mode);
/* NOLINTEND(bugprone-reserved-identifier) */

static char stand_in[32];

FILE *__wrap_fopen(const char *path, const char *mode)
{
	return __real_fopen(strcmp(path, "/proc/self/mountinfo") != 0 ? path : stand_in, mode);
}

int __wrap_gm_fd_open(struct gm_fd *fd, const char *path, int flags, mode_t mode)
{
	static char nothing[32];

	if (!*nothing)
		snprintf(nothing, sizeof(nothing), "/proc/self/fd/%d",
			 memfd_create("info", MFD_CLOEXEC));
	return __real_gm_fd_open(fd, strstr(path, "/stats") ? stand_in : nothing, flags, mode);
}

static void check_stats(const char *text)
{
	static union {
		struct gpumem mount;
		char with_an_empty_root[sizeof(struct gpumem) + 1];
	} fake;
	struct gpumem_device *snapshot;
	const char *key, *value;
	uint64_t number;
	char again[24];

	REQUIRE(!gpumem_device_read(&fake.mount, 0, &snapshot));
	for (size_t n = 0; (key = gpumem_device_key(snapshot, n)); n++) {
		value = gpumem_device_text(snapshot, key);
		REQUIRE(value && strstr(text, key) && strstr(text, value));
		REQUIRE(!strpbrk(key, " \n") && !strchr(value, '\n'));
		if (gpumem_device_number(snapshot, key, &number))
			continue;
		snprintf(again, sizeof(again), "%llu", (unsigned long long)number);
		REQUIRE(!strcmp(value + strspn(value, "0"), number ? again : ""));
	}
	gpumem_device_free(snapshot);
}

static void check_mounts(const char *data, size_t size)
{
	char ours[32];

	snprintf(ours, sizeof(ours), ",user_id=%u,", geteuid());
	if (gm_mount_is_trusted(makedev(0, 50)))
		REQUIRE(memmem(data, size, ours, strlen(ours)) ||
			memmem(data, size, ",user_id=0,", strlen(",user_id=0,")));
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	int fd = memfd_create("input", MFD_CLOEXEC);
	char *text = fuzz_string(data, size);

	REQUIRE(write(fd, data, size) == (ssize_t)size);
	snprintf(stand_in, sizeof(stand_in), "/proc/self/fd/%d", fd);
	check_stats(text);
	check_mounts(text, size);
	close(fd);
	free(text);
	return 0;
}
