// SPDX-License-Identifier: Apache-2.0
/* gpumem doctor. A warning is something that one can live without; a failure is not. */
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/utsname.h>
#include <unistd.h>

#include "common/private_socket.h"
#include "cuda/gpus.h"
#include "include/address.h"
#include "include/gpumem_ioctl.h"
#include "tools/cmd/commands.h"
#include "tools/cmd/target.h"
#include "tools/ui/table.h"
#include "tools/ui/text.h"

#define DESCRIPTORS_WANTED 1024
#define MAPPINGS_WANTED 65530

static const char help[] = "Usage: gpumem doctor [--json] [PATH]\n"
			   "Check this machine and the mount, and say how to fix each problem.\n"
			   "\n"
			   "  gpumem doctor /gpumem\n"
			   "\n"
			   "  -J, --json            print JSON\n";

enum verdict {
	GOOD,
	WARNING,
	FAILURE
};

static const char *const verdicts[] = { "ok", "warn", "fail" };

struct finding {
	const char *check;
	enum verdict verdict;
	char *detail;
	const char *remedy;
};

struct doctor {
	struct finding *findings;
	size_t count;
	struct gm_target target;
	struct gpumem_ioc_info info;
	bool mounted;
};

static void note(struct doctor *doctor, struct finding finding)
{
	if (finding.verdict == GOOD)
		finding.remedy = NULL;
	doctor->findings = gm_grow(doctor->findings, doctor->count, sizeof(finding));
	doctor->findings[doctor->count++] = finding;
}

#define NOTE(check, verdict, remedy, ...) \
	note(doctor, (struct finding){ check, verdict, gm_format(__VA_ARGS__), remedy })

static void check_mount(struct doctor *doctor, const char *path)
{
	char root[PATH_MAX];
	int err = gpumem_find(path, root, sizeof(root));

	if (err) {
		NOTE("mount", err == -ENODEV && !path && !getenv("GPUMEM_ROOT") ? WARNING : FAILURE,
		     "run 'gpumemfs DIR', which also clears a dead mount away", "%s",
		     gpumem_error());
		return;
	}
	doctor->mounted = gm_target_open(&doctor->target, root);
	if (doctor->mounted && !gm_target_ioctl(&doctor->target, GPUMEM_IOC_INFO, &doctor->info))
		NOTE("mount", GOOD, NULL, "%s, served by process %u", root, doctor->info.pid);
	else
		NOTE("mount", FAILURE, "unmount it and run gpumemfs again", "%s gives no answer",
		     root);
}

static void check_gpus(struct doctor *doctor, struct gm_cuda *cuda)
{
	const struct gm_cuda_info *info = gm_cuda_describe(cuda);

	if (info->fallback) {
		NOTE("driver", WARNING,
		     "install NVIDIA's driver; in a container, pass the GPUs in (--gpus all)",
		     "%s, so only the emulator can be used", info->fallback);
		return;
	}
	NOTE("driver", GOOD, NULL, "CUDA %d.%d, from %s", info->version / 1000,
	     info->version % 1000 / 10, info->path);
	for (unsigned int i = 0; i < info->gpu_count; i++) {
		const struct gm_gpu_info *gpu = gm_gpu_describe(gm_cuda_gpu(cuda, i));

		if (gpu->unusable)
			NOTE("gpu", WARNING, "update the driver, or do without this GPU",
			     "GPU %u, %s, cannot be used: %s", i, gpu->name, gpu->unusable);
		else
			NOTE("gpu", gpu->exclusive ? WARNING : GOOD, "run 'nvidia-smi -c DEFAULT'",
			     "GPU %u, %s, %s%s", i, gpu->name, GM_SIZE(gpu->memory),
			     gpu->exclusive ? ", is in exclusive mode" : "");
	}
}

static void check_driver(struct doctor *doctor)
{
	const char *chosen = getenv("GPUMEM_DRIVER");
	struct gm_cuda_config config = { .driver = chosen && *chosen ? chosen : "auto" };
	struct gm_cuda *cuda;
	char why[512];

	if (gm_cuda_load(&config, &cuda, why, sizeof(why))) {
		NOTE("driver", FAILURE, "see whether nvidia-smi works; after an upgrade, reboot",
		     "%s", why);
		return;
	}
	check_gpus(doctor, cuda);
	gm_cuda_unload(cuda);
}

/* Return: 0, or why the device cannot be opened. */
static int try_device(const char *path)
{
	int fd = open(path, O_RDWR | O_CLOEXEC);

	return fd < 0 ? errno : close(fd);
}

static bool is_on_path(const char *program)
{
	char *folders = gm_format("%s", getenv("PATH") ?: "/usr/bin:/bin"), *rest = folders,
	     *folder;
	bool found = false;

	while (!found && (folder = strsep(&rest, ":"))) {
		char *path = gm_format("%s/%s", folder, program);

		found = !access(path, X_OK);
		free(path);
	}
	free(folders);
	return found;
}

/* Only a daemon needs FUSE: a container may well be given nothing but the mount. */
static void check_fuse(struct doctor *doctor)
{
	enum verdict lack = doctor->mounted ? WARNING : FAILURE;
	int err = try_device("/dev/fuse");

	if (err)
		NOTE("fuse", lack,
		     err == EACCES ? "run 'chmod 666 /dev/fuse'" :
				     "run 'modprobe fuse'; give a container --device /dev/fuse "
				     "--cap-add SYS_ADMIN",
		     "/dev/fuse: %s", strerror(err));
	else if (geteuid() && !is_on_path("fusermount3"))
		NOTE("fuse", lack, "install the package fuse3",
		     "only root can mount: no fusermount3");
	else if (geteuid() && access("/etc/mtab", F_OK))
		NOTE("fuse", WARNING, "run 'ln -s ../proc/self/mounts /etc/mtab'",
		     "only root can unmount: there is no /etc/mtab");
	else
		NOTE("fuse", GOOD, NULL, "/dev/fuse can be opened");
}

static void check_cuse(struct doctor *doctor)
{
	int err = try_device("/dev/cuse");

	if (doctor->info.features & GPUMEM_IOC_FEATURE_CHARDEV)
		NOTE("cuse", GOOD, NULL, "the daemon serves /dev/%s", doctor->info.chardev);
	else
		NOTE("cuse", err ? WARNING : GOOD,
		     "sys/ctl does the same; for /dev/gpumem, run 'modprobe cuse' and mount as root",
		     "/dev/cuse%s%s", err ? ": " : " can be opened", err ? strerror(err) : "");
}

static void check_mmap(struct doctor *doctor)
{
	struct utsname system = { 0 };
	bool direct;

	uname(&system);
	direct = doctor->mounted ? doctor->info.features & GPUMEM_IOC_FEATURE_DIRECT_MMAP :
				   strverscmp(system.release, "6.7") >= 0;
	NOTE("mmap", direct ? GOOD : WARNING, "use Linux 6.7 or later, which spares that copy",
	     "Linux %s: shared mmap %s", system.release,
	     direct ? "works beside direct I/O" : "needs all I/O to go through the page cache");
}

static unsigned long read_number(const char *path)
{
	FILE *file = fopen(path, "re");
	char text[32] = "";

	if (!file)
		return 0;
	if (!fgets(text, sizeof(text), file))
		*text = '\0';
	fclose(file);
	return strtoul(text, NULL, 10);
}

static void check_limits(struct doctor *doctor)
{
	unsigned long mappings = read_number("/proc/sys/vm/max_map_count");
	struct rlimit limit;

	if (!getrlimit(RLIMIT_NOFILE, &limit))
		NOTE("limits", limit.rlim_cur < DESCRIPTORS_WANTED ? WARNING : GOOD,
		     "attaching passes descriptors: run 'ulimit -n 4096'", "%llu open files",
		     (unsigned long long)limit.rlim_cur);
	if (mappings)
		NOTE("limits", mappings < MAPPINGS_WANTED ? WARNING : GOOD,
		     "run 'sysctl vm.max_map_count=65530'", "%lu memory mappings", mappings);
	if (!getrlimit(RLIMIT_AS, &limit) && limit.rlim_cur != RLIM_INFINITY)
		NOTE("limits", WARNING, "CUDA reserves a great deal: run 'ulimit -v unlimited'",
		     "the address space is limited to %s", GM_SIZE(limit.rlim_cur));
}

static void check_devices(struct doctor *doctor)
{
	struct gm_usage usage;

	for (unsigned int i = 0; i < doctor->target.end; i++) {
		if (!gm_usage_read(&doctor->target, i, &usage) || strcmp(usage.status, "ok") != 0)
			NOTE("device", FAILURE, "copy out what is in staging, then mount again",
			     "dev%u is lost", i);
		else
			NOTE("device", usage.held_bytes < usage.limit_bytes ? GOOD : WARNING,
			     "nothing more fits: unpin files, or raise sys/devN/limit",
			     "%s (%s): limit %s, %s held, swap %s", usage.device,
			     doctor->info.driver, GM_SIZE(usage.limit_bytes),
			     GM_SIZE(usage.held_bytes), GM_SIZE(usage.swap_limit_bytes));
	}
}

/* Return: 0, or why there is no connection. */
static int try_socket(const struct sockaddr_un *address)
{
	int fd = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0), err;

	if (fd < 0)
		return errno;
	err = connect(fd, (const struct sockaddr *)address, sizeof(*address)) ? errno : 0;
	close(fd);
	return err;
}

static void check_socket(struct doctor *doctor)
{
	struct sockaddr_un address;
	int err = -gm_wire_address(doctor->info.socket, &address) ?: try_socket(&address);

	NOTE("socket", err ? FAILURE : GOOD,
	     "nothing can attach: in a container, bind the socket in and set GPUMEM_SOCKET; if it "
	     "was removed, mount again",
	     "%s: %s", address.sun_path, err ? strerror(err) : "accepts connections");
}

static void check_survival(struct doctor *doctor)
{
	char survives[16] = "";

	gm_daemon_fact(doctor->target.path, "survives", survives, sizeof(survives));
	if (!strcmp(survives, "all"))
		NOTE("crash", GOOD, NULL, "all files and attachments would survive the daemon");
	else if (!strcmp(survives, "swapped"))
		NOTE("crash", WARNING,
		     "update the driver; until then a restart needs swap= for all files, and none attached",
		     "only swapped data would survive the daemon: exported memory failed the trial");
	else
		NOTE("crash", GOOD, NULL, "nothing would survive the daemon without -o supervise");
}

static struct gm_cell finding_cell(const void *row, unsigned int column)
{
	const struct finding *finding = row;
	const char *const texts[] = { finding->check, verdicts[finding->verdict], finding->detail,
				      finding->remedy };

	return (struct gm_cell){ .text = texts[column] };
}

static void print_json(const struct doctor *doctor)
{
	static const struct gm_column columns[] = {
		{ "CHECK", .key = "check" },
		{ "STATUS", .key = "status" },
		{ "DETAIL", .key = "detail" },
		{ "REMEDY", .key = "remedy" },
		{ 0 },
	};
	static const struct gm_table table = { "checks", columns, NULL, finding_cell };

	gm_listing_print_array(&(struct gm_listing){ .table = &table, .json = true },
			       doctor->findings, doctor->count, sizeof(*doctor->findings));
}

static void print_finding(const struct finding *finding)
{
	static const char *const colours[] = { "\033[32m", "\033[33m", "\033[31m" };
	bool colour = gm_text_colour();

	printf("%s%-4s%s  %-6s  ", colour ? colours[finding->verdict] : "",
	       verdicts[finding->verdict], colour ? "\033[m" : "", finding->check);
	gm_text_put(finding->detail, stdout);
	putchar('\n');
	if (finding->remedy)
		printf("%14s%s\n", "-> ", finding->remedy);
}

static void examine(struct doctor *doctor, const char *path)
{
	check_mount(doctor, path);
	check_driver(doctor);
	check_fuse(doctor);
	check_cuse(doctor);
	check_mmap(doctor);
	check_limits(doctor);
	if (!doctor->mounted) {
		NOTE("socket", WARNING, "mount, then run this again",
		     "not checked: there is no mount");
		return;
	}
	check_socket(doctor);
	check_devices(doctor);
	check_survival(doctor);
	gm_target_close(&doctor->target);
}

int gm_command_doctor(int argc, char **argv)
{
	static const struct option options[] = { { "json", no_argument, NULL, 'J' },
						 GM_LAST_OPTIONS };
	struct doctor doctor = { 0 };
	bool json = false, good = true;

	while (gm_next_option(
		argc, argv,
		&(struct gm_syntax){ .letters = "J", .options = options, .help = help }))
		json = true;
	if (argc - optind > 1)
		gm_usage_error("name one path at most");
	examine(&doctor, argv[optind]);
	if (json)
		print_json(&doctor);
	for (size_t i = 0; i < doctor.count; i++) {
		if (!json)
			print_finding(&doctor.findings[i]);
		good &= doctor.findings[i].verdict != FAILURE;
		free(doctor.findings[i].detail);
	}
	free(doctor.findings);
	return gm_exit_status(good);
}
