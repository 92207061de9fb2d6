/* SPDX-License-Identifier: Apache-2.0 */
/* The life of a daemon that a supervisor has started. */
#ifndef GM_FS_SUPERVISE_SUPERVISED_H
#define GM_FS_SUPERVISE_SUPERVISED_H

/** gm_supervised_main() - Return: the exit status. */
int gm_supervised_main(const char *mountpoint);

#endif
