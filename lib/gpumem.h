/* SPDX-License-Identifier: Apache-2.0 */
/* libgpumem: GPU memory as files, from C. The offline planner is in <gpumem_plan.h>. */
#ifndef GPUMEM_H
#define GPUMEM_H

#ifdef __cplusplus
extern "C" {
#endif

/**
 * gpumem_version() - the version of the library in use
 *
 * Return: a static string of the form "MAJOR.MINOR.PATCH".
 */
const char *gpumem_version(void);

#ifdef __cplusplus
}
#endif

#endif
