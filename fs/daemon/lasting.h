/* SPDX-License-Identifier: Apache-2.0 */
#ifndef GM_FS_DAEMON_LASTING_H
#define GM_FS_DAEMON_LASTING_H

#include "fs/daemon/fs.h"

/** gm_lasting_core_new() - make fs->core from the journal. A failure may set *@why. */
int gm_lasting_core_new(struct gm_fs *fs, struct gm_config config, const char **why);

#endif
