// SPDX-License-Identifier: Apache-2.0
/*
 * A program of the CUDA runtime that knows nothing of gpumem. After each step it prints the
 * step's name, and waits for a line of input so that its memory can be looked at.
 */
#include <stdio.h>
#include <stdlib.h>

#define SIZE (6 << 20)
#define THREADS 256

#define CHECK(call) check(call, #call)

static void check(cudaError_t error, const char *call)
{
	if (error != cudaSuccess) {
		fprintf(stderr, "%s: %s\n", call, cudaGetErrorName(error));
		exit(1);
	}
}

static void pause_after(const char *step)
{
	puts(step);
	fflush(stdout);
	getchar();
}

static __global__ void count(unsigned char *bytes)
{
	bytes[blockIdx.x * THREADS + threadIdx.x] = threadIdx.x;
}

static __global__ void increment(unsigned char *bytes)
{
	bytes[blockIdx.x * THREADS + threadIdx.x]++;
}

int main(void)
{
	unsigned char *bytes, last;
	cudaGraphExec_t replay;
	cudaStream_t stream;
	cudaGraph_t graph;

	pause_after("started");

	CHECK(cudaMalloc(&bytes, SIZE));
	count<<<SIZE / THREADS, THREADS>>>(bytes);
	CHECK(cudaGetLastError());
	CHECK(cudaDeviceSynchronize());
	pause_after("launched");

	CHECK(cudaStreamCreate(&stream));
	CHECK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
	increment<<<SIZE / THREADS, THREADS, 0, stream>>>(bytes);
	CHECK(cudaStreamEndCapture(stream, &graph));
	CHECK(cudaGraphInstantiateWithFlags(&replay, graph, 0));
	for (int i = 0; i < 3; i++)
		CHECK(cudaGraphLaunch(replay, stream));
	CHECK(cudaStreamSynchronize(stream));
	CHECK(cudaMemcpy(&last, bytes + SIZE - 1, 1, cudaMemcpyDeviceToHost));
	printf("%d ", last);
	pause_after("replayed");

	CHECK(cudaFree(bytes));
	pause_after("freed");
	return 0;
}
