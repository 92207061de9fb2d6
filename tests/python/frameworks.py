# SPDX-License-Identifier: Apache-2.0
"""NumPy, PyTorch, CuPy and transformers: on the CPU over the emulator, and on CUDA over a GPU.

They are in one script because importing them takes longer than the cases do.
"""

import copy
import io
import json
import os
import runpy
import subprocess
import sys
import unittest.mock
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import tap
from rig import COMMAND, Case, entry, gpumem, is_inside, pack

DEVICE = "cuda" if tap.ON_GPU else "cpu"
EXAMPLE = str(tap.SRCDIR / "examples/shared_model.py")
DTYPES = [
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
    *("bool", "float16", "bfloat16", "float32", "float64", "complex64", "float4_e2m1fn_x2"),
    *(f"float8_{kind}" for kind in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")),
]

os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_PROGRESS_BARS="1", OMP_NUM_THREADS="1")
warnings.simplefilter("error", gpumem.CopyWarning)


class NumPy(Case):
    def test_every_numpy_dtype_is_in_place(self):
        numpy, stock = tap.need("numpy"), tap.need("safetensors.numpy")
        kinds = ["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8", "c8"]
        arrays = {kind: numpy.arange(48).reshape(3, 16).astype(kind) for kind in kinds}
        arrays["empty"] = numpy.zeros((2, 0, 3), "f4")
        arrays["\N{SNOWMAN} scalar"] = numpy.array(True)
        path = self.put("m.safetensors", stock.save(arrays, {"note": "hi"}))
        for mode in ("copy",) if tap.ON_GPU else ("read", "write", "copy"):
            with gpumem.load_safetensors(path, "numpy", mode) as weights:
                self.assertEqual((set(arrays), {"note": "hi"}), (set(weights), weights.metadata))
                self.assertEqual(mode != "copy", gpumem.stat(path).attaches)
                for name, array in arrays.items():
                    numpy.testing.assert_array_equal(weights[name], array, strict=True)
                self.assertEqual(mode != "read", weights["f4"].flags.writeable)
                for buffer in weights.buffers:
                    self.assertTrue(all(is_inside(weights[k].ctypes.data, buffer) for k in kinds))
                    buffer.close()

    def test_only_write_mode_changes_the_file(self):
        self.need_host_memory()
        original = pack({"a": entry(0, 64)}, bytes(64))
        path = self.put("m.safetensors", original)
        gpumem.load_safetensors(path, "numpy", "copy")["a"][0] = 99
        self.assertEqual(original, path.read_bytes())
        gpumem.load_safetensors(path, "numpy", "write")["a"][0] = 99
        self.assertEqual(99, path.read_bytes()[-64])


class TorchCase(Case):
    def setUp(self):
        self.torch = tap.need("torch")
        if tap.ON_GPU and not self.torch.cuda.is_available():
            self.skipTest("this PyTorch cannot use CUDA")
        super().setUp()

    def assert_same(self, expected, seen):
        self.assertEqual((expected.dtype, expected.shape), (seen.dtype, seen.shape))
        if expected.numel():
            raw = [t.reshape(-1).view(self.torch.uint8).tolist() for t in (expected, seen)]
            self.assertEqual(*raw)

    def assert_in_place(self, model):
        buffers = gpumem.weights_of(model).buffers
        for name, parameter in model.named_parameters():
            self.assertTrue(any(is_inside(parameter.data_ptr(), b) for b in buffers), name)
            self.assertIsInstance(parameter, self.torch.nn.Parameter)
            self.assertFalse(parameter.requires_grad)
        self.assertEqual({DEVICE}, {t.device.type for t in (*model.parameters(), *model.buffers())})


class Torch(TorchCase):
    def samples(self):
        torch, tensors = self.torch, {}
        for name in DTYPES:
            if dtype := getattr(torch, name, None):
                raw = torch.arange(64, dtype=torch.uint8) % (2 if name == "bool" else 64)
                tensors[name] = raw.view(dtype).view(2, -1)
                tensors[f"empty {name}"] = torch.empty((0, 2), dtype=dtype)
        return tensors

    def test_every_dtype_loads(self):
        tensors = self.samples()
        path = self.put("m.safetensors", tap.need("safetensors.torch").save(tensors))
        for mode in ("read", "copy"):
            weights = gpumem.load_safetensors(path, mode=mode)
            self.assertEqual(mode == "read", gpumem.stat(path).attaches)
            for name, expected in tensors.items():
                self.assert_same(expected, weights[name])
                self.assertEqual(DEVICE, weights[name].device.type)
                if mode == "read" and expected.numel():
                    self.assertTrue(is_inside(weights[name].data_ptr(), weights.buffers[0]))
            weights.close()

    def test_every_dtype_saves(self):
        tensors = {name: tensor.to(DEVICE) for name, tensor in self.samples().items()}
        tensors["scalar"] = self.torch.tensor(1.5, device=DEVICE, requires_grad=True)
        tensors["turned"] = tensors["float32"].T
        tensors["conjugate"] = tensors["complex64"].conj()
        gpumem.save_safetensors({**tensors, "tied": tensors["int8"].detach()}, self.dev / "m")
        plain = self.mount.scratch / "m"
        plain.write_bytes((self.dev / "m").read_bytes())
        stock = tap.need("safetensors.torch").load_file(plain)
        ours = gpumem.load_safetensors(self.dev / "m")
        self.assertEqual(set(tensors), set(stock))
        self.assertIs(ours["int8"], ours["tied"])
        for name, tensor in tensors.items():
            self.assert_same(tensor.detach().resolve_conj(), stock[name])
            self.assert_same(stock[name], ours[name])

    def test_a_tensor_is_its_own_storage_and_outlives_the_mapping(self):
        path = self.put("m", pack({"a": entry(0, 16), "b": entry(16, 9000)}, b"\7" * 9000))
        with gpumem.load_safetensors(path) as weights:
            tensor = weights["a"]
            self.assertIs(dict, type(copy.deepcopy(weights)))
        saved = io.BytesIO()
        self.torch.save(tensor, saved)
        self.assertLess(saved.tell(), 9000)
        self.assertEqual((7 * 16, 1), (tensor.sum().item(), gpumem.stat(path).attaches))
        del tensor
        self.assertEqual(0, gpumem.stat(path).attaches)

    def test_only_write_mode_changes_the_file(self):
        original = pack({"a": entry(0, 64)}, bytes(64))
        path = self.put("m.safetensors", original)
        for mode, expected in ("copy", 0), ("write", 99):
            tensor = gpumem.load_safetensors(path, mode=mode)["a"]
            tensor[0] = 99
            self.assertEqual(99, tensor.sum().item())
            self.assertEqual(expected, path.read_bytes()[-64])

    def test_a_tensor_outlives_rm_and_the_interpreter(self):
        code = """
import os
sys.kept = gpumem.load_safetensors(sys.argv[1])["a"]
os.unlink(sys.argv[1])
print(sys.kept.sum().item())
"""
        self.assertEqual(
            "112", self.python(code, self.put("m", pack({"a": entry(0, 16)}, b"\7" * 16)))
        )
        self.eventually(lambda: self.mount.stat("deleted_bytes") == 0)

    def test_empty_can_be_read_while_it_is_in_use(self):
        tensor = gpumem.empty(self.dev / "t", (2, 2), self.torch.bfloat16)
        tensor[1] = 1
        self.assertEqual(2, tensor.sum().item())
        self.assertEqual(bytes(4) + b"\x80\x3f" * 2, (self.dev / "t").read_bytes())
        for device in (tensor, tensor.device):
            self.assertEqual(self.dev, gpumem.device_dir(device, self.mount.root))
        with gpumem.attach(self.dev / "t") as buffer:
            self.assert_same(tensor, self.torch.from_dlpack(buffer.view(tensor.dtype, (2, 2))))
            self.assertEqual((self.dev / "t", 4), gpumem.locate(tensor[1]))

    def test_a_pool_puts_tensors_in_files(self):
        if not tap.ON_GPU:
            self.skipTest("no GPU, and PyTorch's CUDA allocator does not run on the emulator")
        with gpumem.torch_pool(self.dev):
            tensor = self.torch.full((3 << 20,), 7, dtype=self.torch.uint8, device="cuda")
        self.assertEqual(7, tensor[-1].item())
        path, offset = gpumem.locate(tensor)
        self.assertEqual(b"\7" * 16, path.read_bytes()[offset : offset + 16])

    def test_pools_nest_repeat_and_run_out(self):
        if not tap.ON_GPU:
            self.skipTest("no GPU, and PyTorch's CUDA allocator does not run on the emulator")

        def file_of_new_tensor(size=3 << 20):
            with gpumem.torch_pool(self.dev), gpumem.torch_pool(self.dev):
                return gpumem.locate(self.torch.ones(size, dtype=self.torch.uint8, device="cuda"))

        self.assertEqual(1, len({file_of_new_tensor() for _ in range(10)}))
        with gpumem.torch_pool(self.dev), ThreadPoolExecutor(1) as thread:
            self.assertEqual(self.dev, thread.submit(file_of_new_tensor).result().path.parents[1])
        with self.assertLogs("gpumem"):
            self.assertRaises(self.torch.cuda.OutOfMemoryError, file_of_new_tensor, 65 << 20)


class CuPy(Case):
    def setUp(self):
        if not tap.ON_GPU:
            self.skipTest("no GPU, and CuPy does not run on the emulator")
        self.cupy = tap.need("cupy")
        super().setUp()

    def test_both_protocols_share_the_file(self):
        with gpumem.create(self.dev / "a", 16) as buffer:
            words = self.cupy.from_dlpack(buffer.view("int32"))
            octets = self.cupy.asarray(buffer)
        words += 1
        self.assertEqual(4, int(octets.sum()))
        self.assertEqual(b"\1\0\0\0" * 4, (self.dev / "a").read_bytes())
        self.assertEqual(self.dev, gpumem.device_dir(words, self.mount.root))

    def test_a_pool_puts_arrays_in_files(self):
        with self.cupy.cuda.using_allocator(gpumem.cupy_pool(self.dev).malloc):
            array = self.cupy.full(3 << 20, 7, "uint8")
            self.assertRaises(MemoryError, self.cupy.empty, 65 << 20, "uint8")
        self.assertEqual(7, int(array[-1]))
        path, offset = gpumem.locate(array)
        self.assertEqual(b"\7" * 16, path.read_bytes()[offset : offset + 16])

    def test_arrays_are_saved_and_loaded(self):
        array = self.cupy.arange(64, dtype="float32").reshape(8, 8)
        gpumem.save_safetensors({"w": array}, self.dev / "m")
        seen = self.cupy.from_dlpack(gpumem.load_safetensors(self.dev / "m", "dlpack")["w"])
        self.assertEqual(array.tolist(), seen.tolist())


class Transformers(TorchCase):
    def setUp(self):
        super().setUp()
        self.transformers = tap.need("transformers")
        self.auto = self.transformers.AutoModelForCausalLM
        self.tokens = self.torch.arange(8, device=DEVICE)[None]

    def save(self, kind, dtype="float32", **settings):
        """A tiny model, saved by transformers in shards, and then copied in."""
        sizes = {"hidden_size": 32, "intermediate_size": 64, "vocab_size": 64}
        counts = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}
        config = self.transformers.AutoConfig.for_model(kind, **sizes, **counts, **settings)
        self.torch.manual_seed(0)
        model = self.auto.from_config(config, dtype=getattr(self.torch, dtype))
        model.generation_config.max_length = 11
        source = self.mount.scratch / kind
        model.save_pretrained(source, max_shard_size="20KB")
        subprocess.run(["cp", "-rL", source, self.dev], check=True)
        return load_as_usual(self.auto, source), self.dev / kind

    def assert_same_outputs(self, usual, model):
        self.assertTrue(self.torch.equal(usual(self.tokens).logits, model(self.tokens).logits))

    def test_a_sharded_tied_llama_keeps_the_dtype_of_its_files(self):
        usual, folder = self.save("llama", "bfloat16", tie_word_embeddings=True)
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps({**config, "dtype": "float32"}))
        model = gpumem.from_pretrained(self.auto, folder, use_cache=False)
        self.assert_in_place(model)
        self.assert_same_outputs(usual, model)
        self.assertIs(model.lm_head.weight, model.model.embed_tokens.weight)
        self.assertEqual((False, False), (model.training, model.config.use_cache))
        self.assertEqual(11, model.generation_config.max_length)

    def test_weights_stay_on_their_device(self):
        # Nothing can be copied off the meta device, so it stands in for a GPU.
        usual, folder = self.save("llama")
        view = gpumem._frameworks._Torch.view
        with unittest.mock.patch(
            "gpumem._frameworks._Torch.view", lambda *args: view(*args).to("meta")
        ):
            for mode in ("read", "write"):
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore", gpumem.CopyWarning)
                    model = gpumem.from_pretrained(
                        type(usual), folder, mode=mode, use_kernels=False
                    )
                self.assertTrue(all(t.is_meta for t in (*model.parameters(), *model.buffers())))

    def test_the_default_device_does_not_become_a_device_map(self):
        # Without a GPU, "meta" stands in: transformers finds it the same way, and refuses it.
        torch, default = self.torch, "cuda" if tap.ON_GPU else "meta"
        usual, folder = self.save("llama")
        warmup = "transformers.modeling_utils.caching_allocator_warmup"
        with unittest.mock.patch(warmup) as reserve:
            with torch.device(default):
                models = [gpumem.from_pretrained(self.auto, folder)]
            torch.set_default_device(default)
            try:
                models.append(gpumem.from_pretrained(self.auto, folder))
                self.assertEqual(default, torch.empty(0).device.type)
            finally:
                torch.set_default_device(None)
        reserve.assert_not_called()
        for model in models:
            self.assert_in_place(model)
            self.assert_same_outputs(usual, model)

    def test_converted_weights_warn_if_writable_until_they_are_saved_again(self):
        usual, folder = self.save("mixtral", num_local_experts=2)
        with self.warns(gpumem.CopyWarning, f"{2 * 3 * 32 * 64 * 4} bytes"):
            model = gpumem.from_pretrained(self.auto, folder, mode="write")
        self.assert_same_outputs(usual, model)
        model.config.save_pretrained(self.dev / "fused")
        gpumem.save_safetensors(model.state_dict(), self.dev / "fused/model.safetensors")
        model = gpumem.from_pretrained(self.auto, self.dev / "fused", mode="write")
        self.assert_in_place(model)
        self.assert_same_outputs(usual, model)

    def test_misuse_is_explained(self):
        path = self.put("bare/model.safetensors", pack({}))
        with self.assertRaisesRegex(FileNotFoundError, "config.json"):
            gpumem.from_pretrained(self.auto, path.parent)
        with self.assertRaisesRegex(TypeError, "device_map"):
            gpumem.from_pretrained(self.auto, path.parent, device_map="auto")
        self.assertRaises(ValueError, gpumem.weights_of, self.torch.nn.Identity())


def load_as_usual(auto, source):
    model = auto.from_pretrained(source).to(DEVICE)
    # On the CPU they lie wherever the file put them, and a sum's last bit depends on alignment.
    for parameter in model.parameters():
        parameter.data = parameter.data.clone()
    return model


class RealModels(TorchCase):
    options = "size=1G,swap=1G"
    text = "The weights stay in"

    def serve(self, folders):
        # A copy would end the server, so its answers show that every parameter is in place.
        strict = "import gpumem, runpy, sys, warnings; del sys.argv[0]; "
        strict += "warnings.simplefilter('error', gpumem.CopyWarning); "
        strict += "runpy.run_path(sys.argv[0], run_name='__main__')"
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        server = subprocess.Popen([sys.executable, "-c", strict, EXAMPLE, *folders], **pipes)
        self.addCleanup(server.communicate)
        self.addCleanup(server.kill)
        return server

    def ask(self, server, line):
        print(line, file=server.stdin, flush=True)
        return json.loads(server.stdout.readline())

    def compare(self, source, folder, answer):
        """Check a model against the usual one, and return it with the usual one's answer."""
        transformers = tap.need("transformers")
        auto = getattr(
            transformers, "AutoModelForCausalLM" if folder.name == "gpt2" else "AutoModel"
        )
        usual, model = load_as_usual(auto, source), gpumem.from_pretrained(auto, folder)
        self.assert_in_place(model)
        tokenizer = transformers.AutoTokenizer.from_pretrained(source)
        inputs = tokenizer(self.text, return_tensors="pt").to(DEVICE)
        self.assertTrue(self.torch.equal(usual(**inputs)[0], model(**inputs)[0]))
        return model, answer(usual, tokenizer, self.text)

    def test_gpt2_and_minilm_are_shared_restarted_and_swapped(self):
        variables = {"gpt2": "GPUMEM_TEST_MODEL", "minilm": "GPUMEM_TEST_ENCODER"}
        sources = {self.dev / k: Path(os.environ[v]) for k, v in variables.items() if os.getenv(v)}
        if not sources:
            self.skipTest("neither GPUMEM_TEST_MODEL nor GPUMEM_TEST_ENCODER is set")
        tap.need("transformers")
        for folder, source in sources.items():
            subprocess.run([COMMAND, "load", "-q", source, folder], check=True)
        files = [folder / "model.safetensors" for folder in sources]
        one_copy = sum(file.stat().st_size for file in files)

        server = self.serve(sources)
        answer = runpy.run_path(EXAMPLE)["answer"]
        models, expected = zip(*(self.compare(s, folder, answer) for folder, s in sources.items()))
        self.assertEqual(list(expected), self.ask(server, self.text))
        self.assertEqual({2}, {gpumem.stat(file).attaches for file in files})
        self.assertLess(self.mount.stat("used_bytes"), one_copy * 1.05)

        server.kill()
        server = self.serve(sources)
        self.assertEqual(list(expected), self.ask(server, self.text))
        self.assertEqual(0, self.mount.stat("swap_in_bytes"))

        self.assertEqual("asleep", self.ask(server, "/sleep"))
        for model in models:
            gpumem.weights_of(model).release()
        for folder in sources:
            gpumem.evict(folder)
        self.assertEqual(0, self.mount.stat("used_bytes"))
        self.assertEqual(list(expected), self.ask(server, self.text))


if __name__ == "__main__":
    tap.main(timeout=300)
