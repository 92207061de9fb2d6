/* SPDX-License-Identifier: Apache-2.0 */
/* Choosing the GPUs, and making a devN with a limit for each (or several, with split=). */
#ifndef GM_FS_DAEMON_DEVICES_H
#define GM_FS_DAEMON_DEVICES_H

#include "fs/daemon/fs.h"

/** gm_devices_choose() - fill in @fs->devices. It logs each GPU that it skips, and any error. */
int gm_devices_choose(struct gm_fs *fs);

/** gm_devices_announce() - log each device with its limit, and warn of GPUs that are full. */
void gm_devices_announce(const struct gm_fs *fs);

/** gm_devices_check_headroom() - Return: 0, or after logging why it is too large, -EINVAL. */
int gm_devices_check_headroom(const struct gm_gpu_info *gpu, uint64_t headroom);

/** gm_devices_min_sms() - min_sms=, or its default on this machine. */
unsigned int gm_devices_min_sms(const struct gm_fs *fs);

/** gm_devices_first() - the lowest devN on the GPU with this ordinal, or GM_NO_DEVICE. */
unsigned int gm_devices_first(const struct gm_fs *fs, unsigned int ordinal);

#endif
