// SPDX-License-Identifier: Apache-2.0
#include "tests/lib/holder.h"

#include <dlfcn.h>
#include <glob.h>
#include <sys/wait.h>

#include "include/gpumem_ioctl.h"
#include "include/program.h"

static struct gpumem_buffer *buffer;

static int allocate(void)
{
	struct gpumem_ioc_program program = { .flags = GPUMEM_IOC_SWAPPABLE };
	int err = gpumem_private_control(client, 0, GPUMEM_IOC_PROGRAM, &program) ?:
			  gpumem_alloc(client, 0, HELD_SIZE, 0, &buffer);

	if (err)
		return err;
	buffer_fill(buffer, HELD_SEED);
	return gpumem_make_swappable(&buffer, 1);
}

static int check(void)
{
	int use = gpumem_use_begin(&buffer, 1, 0, GPUMEM_FOREVER);
	bool same = use > 0 && buffer_holds(buffer, HELD_SEED);

	return use < 0 ? use : gpumem_use_end(use) ?: same ? 0 : -EBADMSG;
}

static int carry_out(enum order order, const char *path)
{
	static int use;

	switch (order) {
	case ATTACH:
		return gpumem_attach(client, path, 0, &buffer);
	case LEASE:
		return gpumem_attach(client, path, GPUMEM_SWAPPABLE, &buffer);
	case ALLOCATE:
		return allocate();
	case OPEN:
		return -ERRNO_OF(open(path, O_RDONLY));
	case BEGIN:
		use = gpumem_use_begin(&buffer, 1, 0, GPUMEM_FOREVER);
		return use < 0 ? use : 0;
	case END:
		return gpumem_use_end(use);
	case CHECK:
		return check();
	case RELEASE:
		return gpumem_release(&buffer, 1);
	case ACQUIRE:
		return gpumem_acquire(&buffer, 1, 0, 0);
	case UNLINK:
		return -ERRNO_OF(unlink(path));
	default:
		return signal(SIGTERM, SIG_IGN) == SIG_ERR ? -errno : 0;
	}
}

static int serve(uid_t uid, const char *path, int orders, int results)
{
	char driver[PATH_MAX];
	enum order order;

	ASSERT_DONE(gpumem_open(".", &client));
	if (uid != getuid()) {
		/* The build tree may be closed to other users. */
		ASSERT_OK(gpumem_driver_path(client, driver, sizeof(driver)));
		ASSERT_TRUE(dlopen(driver, RTLD_NOW));
		gpumem_close(client);
		become_user(uid);
		ASSERT_DONE(gpumem_open(".", &client));
	}
	while (read(orders, &order, sizeof(order)) > 0 && order != QUIT) {
		int result = -carry_out(order, path);

		ASSERT_OK(write(results, &result, sizeof(result)));
	}
	if (buffer)
		gpumem_detach(buffer);
	client_close();
	return 0;
}

struct holder holder_start(uid_t uid, enum order order, const char *path)
{
	int orders[2], results[2];
	struct holder holder;

	ASSERT_OK(pipe2(orders, O_CLOEXEC));
	ASSERT_OK(pipe2(results, O_CLOEXEC));
	holder = (struct holder){ IN_CHILD(serve(uid, path, orders[0], results[1])), orders[1],
				  results[0] };
	close(results[1]); /* the other end stays open, so that telling a dead one is no SIGPIPE */
	ASSERT_EQ(0, holder_do(holder, order));
	return holder;
}

struct holder holder_new(enum order order, const char *path)
{
	if (path)
		ASSERT_EQ(0, file_make(path, HELD_SIZE, HELD_SEED));
	return holder_start(getuid(), order, path);
}

void holder_tell(struct holder holder, enum order order)
{
	ASSERT_OK(write(holder.orders, &order, sizeof(order)));
}

int holder_result(struct holder holder)
{
	int result;

	return read(holder.results, &result, sizeof(result)) > 0 ? result : EPIPE;
}

int holder_do(struct holder holder, enum order order)
{
	holder_tell(holder, order);
	return holder_result(holder);
}

void holder_stop(struct holder holder)
{
	ASSERT_OK(kill(holder.pid, SIGSTOP));
	ASSERT_OK(waitpid(holder.pid, NULL, WUNTRACED));
}

void holder_quit(struct holder holder)
{
	holder_tell(holder, QUIT);
	EXPECT_EQ(0, child_result(holder.pid));
}

const char *holder_dir(struct holder holder)
{
	const char *path;
	glob_t found;

	ASSERT_EQ(0, glob(th_format("dev0/*-%d", holder.pid), 0, NULL, &found));
	path = th_format("%s", found.gl_pathv[0]);
	globfree(&found);
	return path;
}

const char *command(int status, const char *words)
{
	const char *output = th_format("%s/output", th_scratch()), *text;
	const char *line = th_format("GPUMEM_ROOT=$PWD exec \"$0\" %s >\"$1\" 2>&1", words);
	const char *program = th_format("%s/tools/gpumem", th_build_dir());
	int seen = child_result(IN_CHILD(execlp("sh", "sh", "-c", line, program, output, NULL)));

	text = text_read(output);
	EXPECT_EQ(status, seen) TH_LOG("gpumem %s: %s", words, text);
	return text;
}
