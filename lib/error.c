// SPDX-License-Identifier: Apache-2.0
/* Each thread's last error message. */
#include <fcntl.h>
#include <inttypes.h>
#include <libgen.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

#include "common/path.h"
#include "lib/internal.h"

#define HANDLE_MARK ", handle " /* in gm_name_handle() */
#define FUSE_SUPER_MAGIC 0x65735546

static __thread char message[2 * PATH_MAX];

const char *gpumem_error(void)
{
	return message;
}

void gm_error_format(const char *name, const char *format, ...)
{
	int used = snprintf(message, sizeof(message), "%.*s: ", PATH_MAX, name);
	va_list args;

	va_start(args, format);
	vsnprintf(message + used, sizeof(message) - used, format, args);
	va_end(args);
}

static const char *explanation(int err)
{
	switch (-err) {
	case ENOTCONN:
		return "the gpumemfs daemon has gone; run gpumemfs on the mount point again";
	case ENODEV:
		return "not in a gpumemfs mount; copy it into one, such as /gpumem/dev0";
	case ENOSPC:
		return "no room; see gpumem df and the daemon's log";
	case EFBIG:
		return "larger than the device's limit; use another device, or raise size=";
	case EEXIST:
		return "it exists already; remove it, or choose another name";
	case EISDIR:
		return "it is a folder; name a file in it";
	case ENOTDIR:
		return "it leads through a file as if that were a folder; check the path";
	case ELOOP:
		return "too many symbolic links; check where they lead";
	case ENAMETOOLONG:
		return "the path, or a name in it, is too long; shorten it";
	case EROFS:
		return "the mount is read-only; mount it without ro";
	case EBUSY:
		return "it is pinned or attached; see gpumem who, or gpumem unpin";
	case ESTALE:
		return "it is no longer the allocation that was expected; look it up again";
	case EDQUOT:
		return "this user is at a limit on files, memory or holds; delete or detach some, "
		       "or see LIMITS in gpumemfs(8)";
	case EUSERS:
		return "this user has too many connections; end some clients";
	case EMFILE:
		return "this process has no descriptor left; close some, or raise ulimit -n";
	case EACCES:
		return "permission denied; check its owner and mode, and its folders'";
	case EIO:
		return "a copy or a driver call failed; see gpumem doctor and the daemon's log";
	case EPROTO:
		return "the daemon's answer makes no sense; upgrade libgpumem or gpumemfs";
	default:
		return NULL;
	}
}

/* Open the folder that @name is or lies in, if a FUSE daemon serves it. Return: -1 if not. */
static int open_folder(const char *name)
{
	const char *handle = strstr(name, HANDLE_MARK);
	char path[PATH_MAX], real[PATH_MAX];
	struct statfs st;
	int fd;

	if (handle && strlen(handle) == strlen(HANDLE_MARK) + 16)
		snprintf(path, sizeof(path), "%.*s", (int)(handle - name), name);
	else
		snprintf(path, sizeof(path), "%s", name);
	if (!gm_path_resolve(path, real))
		return -1;
	fd = open(real, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
	if (fd < 0)
		fd = open(dirname(real), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
	if (fd < 0 || (!fstatfs(fd, &st) && st.f_type == FUSE_SUPER_MAGIC))
		return fd;
	close(fd);
	return -1;
}

/* These errors have several causes, and only the daemon knows which it was. */
static bool ask_daemon(int err, const char *name)
{
	struct gpumem_ioc_explain answer = { .error = (uint32_t)-err };
	bool known;
	int fd;

	if (err != -ENOSPC && err != -EDQUOT && err != -EFBIG && err != -ENFILE && err != -EIO &&
	    err != -ENOMEM && err != -EBUSY)
		return false;
	fd = open_folder(name);
	if (fd < 0)
		return false;
	known = !gm_fd_ioctl(fd, GPUMEM_IOC_EXPLAIN, &answer);
	close(fd);
	if (known)
		gm_error_format(name, "%.*s", (int)sizeof(answer.text), answer.text);
	return known;
}

void gm_error_describe(int err, const char *name)
{
	int saved = errno;
	char text[128];

	if (!ask_daemon(err, name))
		gm_error_format(name, "%s",
				explanation(err) ?: strerror_r(-err, text, sizeof(text)));
	errno = saved;
}

int gpumem_explain(int error, const char *path)
{
	return gm_error(error, path);
}

int gm_error_making(int err, const char *path)
{
	struct stat found;

	if (err == -ENOENT)
		return gm_error_say(err, path, "its folder does not exist; make it first");
	/* rename() onto a folder gives EISDIR, ENOTEMPTY or ENOTDIR, depending on the path. */
	if ((err == -ENOTEMPTY || err == -ENOTDIR) && !stat(path, &found) && S_ISDIR(found.st_mode))
		return gm_error(-EISDIR, path);
	return gm_error(err, path);
}

int gm_error_flags(unsigned int flags, unsigned int known, const char *name)
{
	if (flags & ~known)
		return gm_error_say(-EINVAL, name, "this call does not take the flags %#x",
				    flags & ~known);
	return 0;
}

int gm_error_released(const struct gpumem_buffer *buffer)
{
	return gm_error_say(-ENXIO, buffer->name, "it is released; acquire it first");
}

int gm_error_lost(const struct gpumem_buffer *buffer)
{
	return gm_error_say(-ESTALE, buffer->name,
			    "it was lost with its daemon; load it and attach it again");
}

struct gm_name gm_error_save(void)
{
	struct gm_name saved;

	snprintf(saved.text, sizeof(saved.text), "%.*s", (int)sizeof(saved.text) - 1, message);
	return saved;
}

void gm_error_restore(const struct gm_name *saved)
{
	snprintf(message, sizeof(message), "%s", saved->text);
}

int gm_errno(void)
{
	return errno == ECONNABORTED ? -ENOTCONN : -errno;
}

int gm_text_copy(char *to, size_t size, const char *text)
{
	size_t needed = strlen(text) + 1;

	if (needed > size)
		return gm_error_say(-ERANGE, text, "too long for the result; pass %zu bytes",
				    needed);
	memcpy(to, text, needed);
	return 0;
}

struct gm_name gm_name_device(const struct gpumem *mount, unsigned int device)
{
	struct gm_name name;

	snprintf(name.text, sizeof(name.text), "%s/dev%u", mount->root, device);
	return name;
}

struct gm_name gm_name_handle(const struct gpumem *mount, uint64_t handle)
{
	struct gm_name name;

	snprintf(name.text, sizeof(name.text), "%s" HANDLE_MARK "%016" PRIx64, mount->root, handle);
	return name;
}
