// SPDX-License-Identifier: Apache-2.0
/*
 * With -Wl,--wrap=gm_message_send: a daemon that serves and never tells its supervisor so. The
 * first to find the file that $GPUMEM_TEST_SILENT names removes it, and is that daemon.
 */
#include <stdlib.h>
#include <unistd.h>

#include "fs/supervise/message.h"

int real_send(int socket, struct gm_sv_header header,
	      const char *text) __asm__("__real_gm_message_send");
int wrap_send(int socket, struct gm_sv_header header,
	      const char *text) __asm__("__wrap_gm_message_send");

int wrap_send(int socket, struct gm_sv_header header, const char *text)
{
	const char *token = getenv("GPUMEM_TEST_SILENT");

	if (header.type == GM_SV_SERVING && token && !unlink(token))
		return 0;
	return real_send(socket, header, text);
}
