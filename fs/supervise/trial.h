/* SPDX-License-Identifier: Apache-2.0 */
/* The trial of whether this driver keeps exported memory after its exporter has been killed. */
#ifndef GM_FS_SUPERVISE_TRIAL_H
#define GM_FS_SUPERVISE_TRIAL_H

#include "cuda/gpus.h"
#include "fs/supervise/keeper.h"

/**
 * gm_trial_run() - it forks, so call it before the driver is loaded. It also has the GPUs' device
 * files kept open, since the last close of one destroys all that is on it.
 *
 * Return: whether the memory was seen to survive.
 */
bool gm_trial_run(const struct gm_cuda_config *config, struct gm_keeper *keeper);

#endif
