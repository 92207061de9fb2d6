/* SPDX-License-Identifier: Apache-2.0 */
/* NVML, which can tell about a GPU without the cost of a context. It is optional. */
#ifndef GM_CUDA_NVML_H
#define GM_CUDA_NVML_H

#include "cuda/driver.h"

struct gm_nvml;

/** gm_nvml_open() - Return: NULL if NVML is absent or does not start. The rest accept that. */
struct gm_nvml *gm_nvml_open(const struct gm_driver *driver);
void gm_nvml_close(struct gm_nvml *nvml);
bool gm_nvml_free_bytes(struct gm_nvml *nvml, const char *uuid, uint64_t *bytes);

/**
 * gm_nvml_programs() - list the @count programs that compute on a GPU, directly or through MPS. A
 * process may come twice. The caller frees *@programs.
 *
 * Return: NULL, or why the list is incomplete.
 */
const char *gm_nvml_programs(struct gm_nvml *nvml, const char *uuid, nvmlProcessInfo_t **programs,
			     size_t *count);

#endif
