/* SPDX-License-Identifier: Apache-2.0 */
#ifndef GM_CORE_RESTORE_H
#define GM_CORE_RESTORE_H

#include "core/mem/mem.h"

/** gm_core_restore() - fill a new core from its journal, with no lock held. */
int gm_core_restore(struct gm_core *core, const char **why);

#endif
