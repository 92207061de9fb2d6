/* SPDX-License-Identifier: Apache-2.0 */
/* What `gpumem run` tells its preload library, through the environment, beside GPUMEM_ROOT. */
#ifndef GM_PRELOAD_SETTINGS_H
#define GM_PRELOAD_SETTINGS_H

#define GM_RUN_MIN_SIZE "GPUMEM_RUN_MIN_SIZE" /* in bytes */
#define GM_RUN_KEEP "GPUMEM_RUN_KEEP" /* only its presence matters */
#define GM_RUN_MIN_SIZE_DEFAULT (2u << 20)

#endif
