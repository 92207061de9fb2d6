// SPDX-License-Identifier: Apache-2.0
/*
 * One connection to the private socket. The input is a run of messages, each after two bytes: its
 * size, and how many descriptors go with it. The supervisor's daemon cannot be started.
 */
#include <fcntl.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include "fs/supervise/changes.h"
#include "fs/supervise/supervisor.h"
#include "tests/fuzz/fuzz.h"

#define MAX_MESSAGES 8
#define FIXED "driver=emu,swap_dir=/a,socket=/b"

static struct gm_supervisor supervisor;

static int open_descriptors(void)
{
	int count = 0;

	for (int fd = 0; fd < 64; fd++)
		count += fcntl(fd, F_GETFD) >= 0;
	return count;
}

/* As the new daemon would, with the text of a restart. */
static void merge(const char *changes)
{
	struct gm_merged merged, again;

	if (!gm_changes_merge(&merged, FIXED ",threads=2", changes, "/mount")) {
		REQUIRE(!strcmp(merged.options.driver, "emu") && !merged.options.private_socket);
		REQUIRE(!strcmp(merged.options.swap_dir, "/a") &&
			!strcmp(merged.options.socket, "/b"));
		REQUIRE(!gm_changes_merge(&again, merged.list, "", "/mount"));
		REQUIRE(again.options.threads == merged.options.threads && !again.live);
		gm_changes_free(&again);
	}
	gm_changes_free(&merged);
}

static void send_all(int socket, struct fuzz_input *input)
{
	for (int i = 0; i < MAX_MESSAGES && input->size; i++) {
		char bytes[256] = "";
		size_t size = fuzz_byte(input), count = fuzz_byte(input) % 3;
		struct iovec part = { bytes, fuzz_take(input, bytes, size) };
		union {
			struct cmsghdr header;
			char room[CMSG_SPACE(2 * sizeof(int))];
		} rights = { .room = "" }; /* descriptor 0 */
		struct msghdr message = { .msg_iov = &part, .msg_iovlen = 1 };

		rights.header.cmsg_len = CMSG_LEN(count * sizeof(int));
		rights.header.cmsg_level = SOL_SOCKET;
		rights.header.cmsg_type = SCM_RIGHTS;
		message.msg_control = &rights;
		message.msg_controllen = count ? CMSG_SPACE(count * sizeof(int)) : 0;
		REQUIRE(sendmsg(socket, &message, 0) >= 0);
		merge(bytes + sizeof(struct gm_sv_header));
	}
	shutdown(socket, SHUT_WR);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	static struct gm_message answer;
	int before = open_descriptors(), ends[2], type, last = 0;

	supervisor = (struct gm_supervisor){
		.process.signals = -1,
		.children = -1,
		.predecessor = -1,
		.device = 1,
		.program = "/dev/null/gpumemfs",
	};
	REQUIRE(gm_store_put(&supervisor.store, (struct gm_sv_name){ GM_KEPT_CORE, 1 }, dup(0)));
	REQUIRE(!socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends));
	send_all(ends[0], &(struct fuzz_input){ data, size });
	gm_supervisor_answer(&supervisor, ends[1]);
	close(ends[1]);
	while ((type = gm_message_receive(ends[0], &answer, 0)) > 0) {
		gm_message_discard(&answer);
		last = type;
	}
	close(ends[0]);

	REQUIRE(last == (supervisor.superseded ? GM_SV_COMMIT : GM_SV_FAILED));
	REQUIRE(HASH_COUNT(supervisor.store.all) == 1 && !supervisor.daemon.pid);
	gm_store_clear(&supervisor.store);
	while (waitpid(-1, NULL, WNOHANG) > 0) /* the sanitizer's symbolizer is a child too */
		;
	REQUIRE(open_descriptors() == before);
	return 0;
}
