/* SPDX-License-Identifier: Apache-2.0 */
/*
 * What `gpumem run` tells its preload library, through the environment, beside GPUMEM_ROOT. Each is
 * a decimal number, and is unset where it would be 0.
 */
#ifndef GM_PRELOAD_SETTINGS_H
#define GM_PRELOAD_SETTINGS_H

#define GM_RUN_MIN_SIZE "GPUMEM_RUN_MIN_SIZE" /* in bytes; always set */
#define GM_RUN_KEEP "GPUMEM_RUN_KEEP"
#define GM_RUN_ALL "GPUMEM_RUN_ALL"
#define GM_RUN_SWAPPABLE "GPUMEM_RUN_SWAPPABLE"
#define GM_RUN_RECALL_ALWAYS "GPUMEM_RUN_RECALL_ALWAYS"
#define GM_RUN_LIMIT "GPUMEM_RUN_LIMIT" /* in bytes */
#define GM_RUN_GROUP "GPUMEM_RUN_GROUP" /* names the processes that share the limit */
#define GM_RUN_PRIORITY "GPUMEM_RUN_PRIORITY"
#define GM_RUN_MIN_SIZE_DEFAULT (2u << 20)

#endif
