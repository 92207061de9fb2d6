// SPDX-License-Identifier: Apache-2.0
/* gpumem restart. The supervisor does the work, and its answer says how that went. */
#include <errno.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/uio.h>
#include <unistd.h>

#include "common/private_socket.h"
#include "include/supervisor.h"
#include "tools/cmd/commands.h"
#include "tools/cmd/target.h"
#include "tools/ui/text.h"

static const char help[] =
	"Usage: gpumem restart [-o OPTIONS] [DIR]\n"
	"Hand a supervised mount over to the installed gpumemfs. Files and programs go on.\n"
	"\n"
	"  gpumem restart -o threads=8 /gpumem\n"
	"\n"
	"  -o, --options LIST    change these mount options\n";

/* Return: whether the successor serves. Otherwise @text is the reason. */
static bool ask(int socket, char text[GM_SV_TEXT_MAX + 1])
{
	struct gm_sv_header header = { GM_SV_VERSION, .type = GM_SV_RESTART };
	struct iovec parts[] = { { &header, sizeof(header) }, { text, strlen(text) } };
	ssize_t size;

	/* A refusal may have come already, in which case this fails and the read does not. */
	sendmsg(socket, &(struct msghdr){ .msg_iov = parts, .msg_iovlen = 2 }, MSG_NOSIGNAL);
	parts[1].iov_len = GM_SV_TEXT_MAX;
	do
		size = readv(socket, parts, 2);
	while (size < 0 && (errno == EINTR || errno == ECONNRESET));
	if (size < (ssize_t)sizeof(header)) {
		snprintf(text, GM_SV_TEXT_MAX, "the supervisor has gone");
		return false;
	}
	text[(size_t)size - sizeof(header)] = '\0';
	return header.type == GM_SV_SERVING;
}

static bool restart(const char *path, char text[GM_SV_TEXT_MAX + 1])
{
	char root[PATH_MAX], why[512];
	bool good;
	int fd;

	if (gpumem_find(path, root, sizeof(root))) {
		gm_warn("%s", gpumem_error());
		return false;
	}
	fd = gm_private_connect(root, NULL, why, sizeof(why));
	good = fd >= 0 && ask(fd, text);
	if (!good)
		gm_warn("cannot restart %s: %s", root, fd < 0 ? why : text);
	if (fd >= 0)
		close(fd);
	return good;
}

int gm_command_restart(int argc, char **argv)
{
	static const struct option options[] = { { "options", required_argument, NULL, 'o' },
						 GM_LAST_OPTIONS };
	static const struct gm_syntax syntax = {
		.letters = "o:", .options = options, .help = help
	};
	static char text[GM_SV_TEXT_MAX + 1];
	size_t used = 0;

	while (gm_next_option(argc, argv, &syntax)) {
		used += (size_t)snprintf(text + used, sizeof(text) - used, "%s%s", used ? "," : "",
					 optarg);
		if (used >= GM_SV_TEXT_MAX)
			gm_usage_error("the options must be under %d bytes", GM_SV_TEXT_MAX);
	}
	if (argc - optind > 1)
		gm_usage_error("name one mount at most");
	return gm_exit_status(restart(argv[optind], text));
}
