// SPDX-License-Identifier: Apache-2.0
/* Graphs. One is a list of captured work, and launching its instance queues that work again. */
#include <stdlib.h>

#include "cuda/emu/emu.h"

struct emu_graph {
	size_t count;
	struct emu_work *work;
};

static CUresult create(enum emu_id_kind kind, uint64_t *id)
{
	struct emu_graph *graph = calloc(1, sizeof(*graph));

	*id = graph ? emu_id_add(kind, graph) : 0;
	if (*id)
		return CUDA_SUCCESS;
	free(graph);
	return CUDA_ERROR_OUT_OF_MEMORY;
}

static CUresult find(enum emu_id_kind kind, uint64_t id, struct emu_graph **graph)
{
	*graph = emu_id_find(kind, id);
	return *graph ? CUDA_SUCCESS : emu_invalid("no such graph");
}

static CUresult append(enum emu_id_kind kind, uint64_t id, const struct emu_work *work)
{
	struct emu_graph *graph;
	struct emu_work *grown;
	CUresult err = find(kind, id, &graph);

	if (err)
		return err;
	grown = reallocarray(graph->work, graph->count + 1, sizeof(*grown));
	if (!grown)
		return CUDA_ERROR_OUT_OF_MEMORY;
	graph->work = grown;
	graph->work[graph->count++] = *work;
	return CUDA_SUCCESS;
}

static CUresult destroy(enum emu_id_kind kind, uint64_t id)
{
	struct emu_graph *graph;
	CUresult err = find(kind, id, &graph);

	if (err)
		return err;
	emu_id_remove(id);
	free(graph->work);
	free(graph);
	return CUDA_SUCCESS;
}

CUresult emu_graph_create(uint64_t *id)
{
	return create(EMU_ID_GRAPH, id);
}

CUresult emu_graph_append(uint64_t id, const struct emu_work *work)
{
	return work->kind == EMU_WORK_WAIT ? CUDA_SUCCESS : append(EMU_ID_GRAPH, id, work);
}

CUresult emu_graph_destroy(uint64_t id)
{
	return destroy(EMU_ID_GRAPH, id);
}

CUresult cuGraphCreate(CUgraph *graph, unsigned int flags)
{
	EMU_ENTER(cuGraphCreate);
	uint64_t id;
	CUresult err = graph && !flags ? emu_graph_create(&id) :
					 emu_invalid("cuGraphCreate has a bad argument");

	if (!err)
		*graph = (CUgraph)emu_pointer(id);
	return err;
}

CUresult cuGraphDestroy(CUgraph graph)
{
	EMU_ENTER(cuGraphDestroy);
	return emu_graph_destroy((uintptr_t)graph);
}

static bool is_mapped(const struct emu_work *work)
{
	const struct emu_copy *copy = &work->copy;
	bool reads = copy->direction != GM_EMU_UPLOAD && copy->direction != GM_EMU_FILL;

	return work->kind != EMU_WORK_COPY ||
	       ((copy->direction == GM_EMU_DOWNLOAD || emu_mapping_find(copy->to)) &&
		(!reads || emu_mapping_find(copy->from)));
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec *instance, CUgraph graph, unsigned long long flags)
{
	EMU_ENTER_WORK(cuGraphInstantiateWithFlags);
	struct emu_graph *found;
	uint64_t id;
	CUresult err = instance && !flags ? find(EMU_ID_GRAPH, (uintptr_t)graph, &found) :
					    emu_invalid("an instance needs a result and no flags");

	err = err ?: create(EMU_ID_INSTANCE, &id);
	if (err)
		return err;
	for (size_t i = 0; !err && i < found->count; i++)
		err = is_mapped(&found->work[i]) ? append(EMU_ID_INSTANCE, id, &found->work[i]) :
						   emu_invalid("a graph copies unmapped memory");
	if (err)
		destroy(EMU_ID_INSTANCE, id);
	else
		*instance = (CUgraphExec)emu_pointer(id);
	return err;
}

CUresult cuGraphExecDestroy(CUgraphExec instance)
{
	EMU_ENTER(cuGraphExecDestroy);
	return destroy(EMU_ID_INSTANCE, (uintptr_t)instance);
}

CUresult cuGraphLaunch(CUgraphExec instance, CUstream stream)
{
	EMU_ENTER_WORK(cuGraphLaunch);

	/* Queuing may unlock, so both are looked up again each time. */
	for (size_t i = 0;; i++) {
		struct emu_graph *graph;
		struct emu_stream *queue;
		struct emu_work work;
		CUresult err = emu_stream_use(stream, &queue) ?: emu_stream_join(queue);

		err = err ?: find(EMU_ID_INSTANCE, (uintptr_t)instance, &graph);
		if (err || i == graph->count)
			return err;
		work = graph->work[i];
		err = emu_queue_add(queue, &work);
		if (err)
			return err;
	}
}
