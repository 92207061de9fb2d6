// SPDX-License-Identifier: Apache-2.0
/* What a small file costs, on the device and in the daemon. */
#include <err.h>
#include <fcntl.h>
#include <unistd.h>

#include "tests/bench/bench.h"
#include "tests/bench/mount.h"

#define FILES 100000
#define FILE_SIZE 1024

static void make_files(const struct bench_mount *fs, int from, int to)
{
	static const char data[FILE_SIZE] = "data";
	char path[sizeof(fs->dir) + 32];

	for (int i = from; i < to; i++) {
		int fd;

		snprintf(path, sizeof(path), "%s/file-%06d", fs->dir, i);
		fd = open(path, O_WRONLY | O_CREAT | O_EXCL, 0644);
		if (fd < 0 || write(fd, data, sizeof(data)) != sizeof(data) || close(fd))
			err(EXIT_FAILURE, "%s", path);
	}
}

/* Anonymous memory only: the emulator's device memory is shared memory in the same process. */
static double daemon_bytes(const struct bench_mount *fs)
{
	char dir[32];

	snprintf(dir, sizeof(dir), "/proc/%d", fs->daemon);
	return 1024.0 * bench_read_number(dir, "status", "RssAnon:");
}

int main(void)
{
	static struct bench_mount fs;
	double before, on_device;
	bool met;

	bench_mount_gpumemfs(&fs, "size=1G");
	/* The first file brings up the context and the copy buffers, which all files share. */
	make_files(&fs, 0, 1);
	before = daemon_bytes(&fs);
	make_files(&fs, 1, FILES);
	on_device = bench_read_number(fs.top, "sys/dev0/stats", "device_bytes");

	met = bench_verdict("100,000 files of 1 KiB: device bytes / file bytes",
			    on_device / FILES / FILE_SIZE, BENCH_AT_MOST, 1.1);
	met &= bench_verdict("100,000 files of 1 KiB: daemon bytes for each",
			     (daemon_bytes(&fs) - before) / (FILES - 1), BENCH_AT_MOST, 600);
	return !met;
}
