/* SPDX-License-Identifier: Apache-2.0 */
/* File names in JSON Lines. Listings are long, so lines are printed and never built as objects. */
#ifndef GM_FS_DAEMON_JSON_H
#define GM_FS_DAEMON_JSON_H

#include <stdio.h>

/**
 * gm_json_path() - print the member "path". A byte that is not UTF-8 becomes U+FFFD, and the member
 * "path_hex" then follows with the exact bytes. Control characters are escaped.
 */
void gm_json_path(FILE *out, const char *path);

#endif
