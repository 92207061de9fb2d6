# SPDX-License-Identifier: Apache-2.0
"""Whole models: from_pretrained() against transformers itself, writes to weights, and bind().

They are in one script because importing the libraries takes longer than the cases do.
"""

import copy
import errno
import io
import itertools
import json
import os
import shutil
import subprocess
import sys
import tempfile
import unittest.mock
import warnings

import tap
from hub import Hub
from rig import COMMAND, Case, gpumem, is_inside, tree

DEVICE = "cuda" if tap.ON_GPU else "cpu"
INDEX = "model.safetensors.index.json"

home = tempfile.TemporaryDirectory(prefix="gpumem-hub.")
hub = Hub(home.name)
os.environ.update(OMP_NUM_THREADS="1", TRANSFORMERS_VERBOSITY="error", TQDM_DISABLE="1")
os.umask(0o022)
warnings.simplefilter("error", gpumem.CopyWarning)


def edit_json(path, **changes):
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))


class ModelCase(Case):
    options = "size=256M"

    def setUp(self):
        global torch
        torch = tap.need("torch")
        if tap.ON_GPU and not torch.cuda.is_available():
            self.skipTest("this PyTorch cannot use CUDA")
        super().setUp()
        os.environ["GPUMEM_ROOT"] = str(self.mount.root)
        self.disk = self.mount.scratch / "model"
        self.tokens = torch.arange(8, device=DEVICE)[None]

    @property
    def auto(self):
        return tap.need("transformers").AutoModelForCausalLM

    def tiny(self, seed=0, kind="llama", **settings):
        sizes = {"hidden_size": 32, "intermediate_size": 64, "vocab_size": 64}
        counts = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}
        config = tap.need("transformers").AutoConfig.for_model(kind, **sizes, **counts, **settings)
        torch.manual_seed(seed)
        return self.auto.from_config(config).eval()

    def copy_in(self, name="model"):
        return shutil.copytree(self.disk, self.dev / name)

    def assert_same(self, usual, model):
        def tensors(module):
            return {**dict(module.named_buffers()), **module.state_dict()}

        wanted, seen = tensors(usual), tensors(model)
        self.assertEqual((type(usual), list(wanted)), (type(model), list(seen)))
        for name, tensor in wanted.items():
            self.assertEqual((tensor.dtype, DEVICE), (seen[name].dtype, seen[name].device.type))
            self.assertTrue(torch.equal(tensor.to(DEVICE), seen[name]), name)

    def private(self, model):
        """The names of the parameters that are not in the model's files."""
        buffers = gpumem.weights_of(model).buffers
        named = model.named_parameters()
        return [name for name, p in named if not any(is_inside(p.data_ptr(), b) for b in buffers)]


class AsTransformers(ModelCase):
    def layouts(self):
        """Ways to fill a folder, each with weights of its own."""
        disk, seeds = self.disk, itertools.count()

        def save(where=disk, **options):
            self.tiny(next(seeds)).save_pretrained(where, **options)

        def named_in_config():
            save(variant="other")
            save()
            edit_json(disk / "config.json", transformers_weights="model.other.safetensors")

        def overlay():
            save(max_shard_size="20KB")
            name, index = "model.norm.weight", json.loads((disk / INDEX).read_text())
            tap.need("safetensors.torch").save_file({name: torch.rand(32)}, disk / "z.safetensors")
            index["weight_map"].update({name: "z.safetensors", "absent": "z.safetensors"})
            edit_json(disk / INDEX, **index)

        def file_and_shards():
            save(disk / "sub")
            save(max_shard_size="20KB")
            shutil.copy(disk / "sub/model.safetensors", disk)

        return {
            "a variant": lambda: (save(variant="v"), save()),
            "sharded variant": lambda: (save(variant="v", max_shard_size="20KB"), save()),
            "only a variant": lambda: save(variant="v", max_shard_size="20KB"),
            "named in the config": named_in_config,
            "an overlay": overlay,
            "a file, shards and a subfolder": file_and_shards,
        }

    def test_each_layout_and_option_gives_the_same_model_or_the_same_refusal(self):
        compared, choices = 0, [{}, {"variant": "v"}, {"subfolder": "sub"}, {"dtype": "bfloat16"}]
        choices += {"use_safetensors": False}, {"key_mapping": {"^x": "y"}, "rms_norm_eps": 0.5}
        for number, (layout, fill) in enumerate(self.layouts().items()):
            self.disk.mkdir(exist_ok=True)
            fill()
            hub.publish(f"owner/{number}", shutil.copytree(self.disk, self.disk.with_name(layout)))
            paths = self.copy_in(layout), f"owner/{number}"
            for options in choices:
                try:
                    usual = self.auto.from_pretrained(self.disk, **options)
                except (OSError, ValueError):
                    usual = None
                for path in paths:
                    with self.subTest(layout, path=path, **options):
                        if usual is None:
                            with self.assertRaises(OSError):
                                gpumem.from_pretrained(self.auto, path, **options)
                            continue
                        model = gpumem.from_pretrained(self.auto, path, **options)
                        self.assert_same(usual, model)
                        self.assertEqual(usual.config.rms_norm_eps, model.config.rms_norm_eps)
                        self.assertEqual([], self.private(model))
                        compared += 1
            shutil.rmtree(self.disk)
        self.assertGreaterEqual(compared, 40)

    def test_where_transformers_overrules_the_index_it_is_said(self):
        self.tiny().save_pretrained(self.disk, max_shard_size="20KB")
        name, index = "model.norm.weight", json.loads((self.disk / INDEX).read_text())
        tap.need("safetensors.torch").save_file({name: torch.rand(32)}, self.disk / "a.safetensors")
        edit_json(self.disk / INDEX, weight_map={**index["weight_map"], name: "a.safetensors"})
        with self.warns(UserWarning, "transformers takes it from"):
            model = gpumem.from_pretrained(self.auto, self.copy_in())
        self.assert_same(self.auto.from_pretrained(self.disk), model)

    def test_an_adapter_is_applied_and_never_taken_for_the_model(self):
        peft = tap.need("peft")
        self.tiny().save_pretrained(self.disk)
        lora = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
        peft.get_peft_model(self.tiny(), lora).save_pretrained(self.disk)
        path = self.copy_in()
        with self.warns(gpumem.CopyWarning, "lora_A"):
            model = gpumem.from_pretrained(self.auto, path)
        self.assert_same(self.auto.from_pretrained(self.disk), model)
        for name in "model.safetensors", "config.json":
            (path / name).unlink()
            with self.fails(errno.ENOENT, "only an adapter"):
                gpumem.from_pretrained(self.auto, path)

    def test_a_file_of_another_name_loads_only_if_it_is_the_whole_model(self):
        usual = self.tiny()
        usual.save_pretrained(self.disk)
        path = self.copy_in()
        (path / "model.safetensors").rename(path / "mine.safetensors")
        for where in path, path / "mine.safetensors":
            self.assert_same(usual, gpumem.from_pretrained(self.auto, where))
        gpumem.save_safetensors({"other": torch.ones(4)}, path / "mine.safetensors")
        with self.fails(errno.ENOENT, "lacks some of the weights"):
            gpumem.from_pretrained(self.auto, path)

    def test_a_folder_replaced_in_mid_load_is_not_mixed(self):
        self.tiny(1).save_pretrained(self.disk)
        path, usual = gpumem.load(self.disk), self.tiny(2, rms_norm_eps=0.5)
        usual.save_pretrained(self.disk)
        fill, pending = gpumem._supply.Supply.fill, [self.disk]

        def replace_then_fill(*args):
            if pending:
                gpumem.load(pending.pop())
            return fill(*args)

        with unittest.mock.patch("gpumem._supply.Supply.fill", replace_then_fill):
            model = gpumem.from_pretrained(self.auto, path)
        self.assert_same(usual, model)
        self.assertEqual(0.5, model.config.rms_norm_eps)


class Converting(ModelCase):
    def test_it_is_done_once_into_a_whole_folder_that_goes_with_its_source(self):
        for kind, options in ("llama", {"dtype": "bfloat16"}), ("mixtral", {}):
            self.tiny(kind=kind, num_local_experts=2).save_pretrained(self.disk)
            (self.disk / "tokenizer.json").write_text("{}")
            path, usual = self.copy_in(kind), self.auto.from_pretrained(self.disk, **options)
            first = gpumem.from_pretrained(self.auto, path, **options)
            with unittest.mock.patch("gpumem._convert.read_tensor", side_effect=AssertionError):
                model = gpumem.from_pretrained(self.auto, path, use_cache=False, **options)
            self.assert_same(usual, model)
            self.assertEqual([], self.private(model))
            (file,), (again,) = (gpumem.weights_of(m).buffers for m in (first, model))
            self.assertEqual(file.handle, again.handle)
            self.assertEqual(0, gpumem.stat(path / "model.safetensors").resident_bytes)
            self.assertEqual(tree(self.disk), tree(file.path.parent))
            self.assert_same(usual, gpumem.from_pretrained(self.auto, file.path.parent))
            outside = shutil.copytree(file.path.parent, self.disk.with_name(kind))
            self.assert_same(usual, self.auto.from_pretrained(outside))
            model.save_pretrained(outside)
            self.assert_same(usual, self.auto.from_pretrained(outside))

            self.tiny(1, kind, num_local_experts=2).save_pretrained(self.disk)
            shutil.copy(self.disk / "model.safetensors", path)
            usual = self.auto.from_pretrained(self.disk, **options)
            self.assert_same(usual, gpumem.from_pretrained(self.auto, path, **options))
            (path / "model.safetensors").unlink()
        self.eventually(lambda: not list(self.dev.glob("*/converted-*")))

    def test_with_no_room_for_it_the_conversion_is_private_and_says_so(self):
        self.tiny().save_pretrained(self.disk)
        full = OSError(errno.ENOSPC, "the device is full")
        failing = unittest.mock.patch("gpumem._convert.write_all", side_effect=full)
        with failing, self.warns(gpumem.CopyWarning, "the device is full"):
            model = gpumem.from_pretrained(self.auto, self.copy_in(), dtype="float16")
        self.assert_same(self.auto.from_pretrained(self.disk, dtype="float16"), model)

    def test_load_casts_and_converts_pickles_on_disk_on_the_mount_and_by_name(self):
        usual = self.tiny(tie_word_embeddings=True)
        usual.config.dtype = "float32"
        usual.config.save_pretrained(self.disk)
        state = usual.state_dict()
        homes = {name: f"pytorch_model-0000{1 + ('mlp' in name)}-of-00002.bin" for name in state}
        for file in set(homes.values()):
            torch.save({k: v for k, v in state.items() if homes[k] == file}, self.disk / file)
        index = json.dumps({"metadata": {}, "weight_map": homes})
        (self.disk / "pytorch_model.bin.index.json").write_text(index)
        hub.publish("owner/pickled", self.disk)
        mounted = self.copy_in("pickled")
        with self.fails(errno.ENOENT, "gpumem.load()"):
            gpumem.from_pretrained(self.auto, mounted)
        self.assert_same(usual, gpumem.from_pretrained(self.auto, "owner/pickled"))
        half = self.auto.from_pretrained(self.disk, dtype=torch.float16)
        for source in self.disk, mounted, "owner/pickled", gpumem.load(self.disk):
            path = gpumem.load(source, dtype=torch.float16)
            model = gpumem.from_pretrained(self.auto, path)
            self.assert_same(half, model)
            self.assertEqual([], self.private(model))
            self.assertEqual("float16", json.loads((path / "config.json").read_text())["dtype"])
        self.assert_same(usual, gpumem.from_pretrained(self.auto, "owner/pickled"))

    def test_a_converted_folder_is_a_source_like_any_other(self):
        self.tiny().save_pretrained(self.disk)
        converted = gpumem.load(self.copy_in(), dtype="float16")
        self.assertEqual(converted, gpumem.load(converted))
        gpumem.load(converted.parent / "model.safetensors", dtype="float16")  # a copy of one file
        marked = shutil.copytree(converted, self.dev / "marked")  # with attributes, as by cp -a
        for number, source in enumerate((converted, marked, converted.parent)):
            by_command = self.dev / f"command{number}"
            subprocess.run([COMMAND, "load", "-q", source, by_command], check=True)
            for path in by_command, gpumem.load(source, self.dev / f"call{number}"):
                self.assertEqual(tree(self.disk), tree(path))

    def test_a_converted_folder_that_was_kept_is_neither_left_out_nor_replaced(self):
        self.tiny().save_pretrained(self.disk)
        source = self.copy_in()
        kept = gpumem.load(source, dtype="float16")
        weights = (kept / "model.safetensors").read_bytes()
        kept.rename(self.dev / "aside").rename(kept)
        self.tiny(1).save_pretrained(self.disk)
        shutil.copy(self.disk / "model.safetensors", source)
        self.assertNotEqual(kept, gpumem.load(source, dtype="float16"))
        subprocess.run([COMMAND, "load", "-q", source, self.dev / "command"], check=True)
        for path in source, self.dev / "command", gpumem.load(source, self.dev / "call"):
            self.assertEqual(weights, (path / kept.name / "model.safetensors").read_bytes())

    def test_an_outdated_converted_folder_is_not_replaced_over_a_users_link(self):
        self.tiny().save_pretrained(self.disk)
        source = self.copy_in()
        converted = gpumem.load(source, dtype="float16")
        (self.dev / "empty").mkdir()
        (converted / "mine").symlink_to(self.dev / "empty")
        shutil.copy(self.disk / "model.safetensors", source)
        self.eventually(lambda: os.listdir(converted) == ["mine"])
        self.assertNotEqual(converted, gpumem.load(source, dtype="float16"))
        self.assertTrue((converted / "mine").is_symlink())

    def test_a_converted_folder_that_was_edited_stays_and_stops_no_load(self):
        self.tiny().save_pretrained(self.disk)
        source, edited = self.copy_in(), []
        for _ in range(3):
            edited.append(gpumem.load(source, dtype="float16"))
            self.assertEqual(tree(self.disk), tree(edited[-1]))
            (edited[-1] / "config.json").write_text("mine")
        for folder in edited:
            self.assertEqual(tree(self.disk), tree(folder))
            self.assertEqual("mine", (folder / "config.json").read_text())

    def test_a_converted_folder_to_which_others_can_add_files_is_not_used(self):
        self.tiny().save_pretrained(self.disk)
        source = self.copy_in()
        gpumem.load(source, dtype="float16").chmod(0o1777)
        self.assertEqual(0, gpumem.load(source, dtype="float16").stat().st_mode & 0o022)

    def test_a_converted_folder_shows_nothing_that_a_private_folder_hides(self):
        self.tiny().save_pretrained(self.disk)
        for mode, expected in (0o700, 0o700), (0o750, 0o750), (0o711, 0o755):
            hidden, links = self.copy_in(f"hidden{mode:o}"), self.dev / f"links{mode:o}"
            hidden.chmod(mode)
            links.mkdir()
            for file in hidden.iterdir():
                file.chmod(0o644)
                (links / file.name).symlink_to(file)
            self.assertEqual(expected, gpumem.load(links, dtype="float16").stat().st_mode & 0o777)

    def test_nothing_is_converted_or_reused_beside_a_writer(self):
        self.tiny().save_pretrained(self.disk)
        source = self.copy_in()
        writer = gpumem.attach(source / "model.safetensors", writable=True)
        with writer, self.fails(errno.EBUSY, "model.safetensors", "attached for writing"):
            gpumem.load(source, dtype="float16")

    def test_another_models_converted_copy_is_not_attached(self):
        self.tiny().save_pretrained(self.disk)
        usual, source = self.auto.from_pretrained(self.disk, dtype="float16"), self.copy_in()
        self.tiny(1).save_pretrained(self.disk)
        other = gpumem.from_pretrained(self.auto, self.copy_in("other"), dtype="float16")
        theirs, get = [gpumem.weights_of(other).buffers[0].path], gpumem._derived.Derived.get

        def get_and_swap(*args):
            path = get(*args)
            if theirs:
                theirs.pop().rename(f"{path}/model.safetensors")
            return path

        with unittest.mock.patch("gpumem._derived.Derived.get", get_and_swap):
            self.assert_same(usual, gpumem.from_pretrained(self.auto, source, dtype="float16"))

    def test_converting_again_ends_no_holder_of_the_outdated_copy(self):
        self.tiny().save_pretrained(self.disk)
        source = self.copy_in()
        path = gpumem.load(source, dtype="float16") / "model.safetensors"
        (self.mount.root / "sys/options").write_text("delete=kill")
        code = "import gpumem, sys; b = gpumem.attach(sys.argv[1]); print(flush=True); input()"
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen([sys.executable, "-c", code, path], **pipes) as holder:
            holder.stdout.readline()
            shutil.copy(self.disk / "model.safetensors", source)
            gpumem.load(source, dtype="float16")
            self.assertLess(0, self.mount.stat("deleted_bytes"))
            holder.communicate(b"\n")
        self.assertEqual(0, holder.returncode)

    def test_converting_in_place_names_a_link_out_of_the_mount(self):
        self.tiny().save_pretrained(self.disk)
        source = self.copy_in()
        (source / "outside.json").symlink_to(self.disk / "config.json")
        with self.fails(errno.EXDEV, "outside.json", "link out of the mount"):
            gpumem.load(source, dtype="float16")

    def test_a_converted_folder_obeys_key_mapping(self):
        self.tiny(kind="mixtral", num_local_experts=2).save_pretrained(self.disk)
        first = gpumem.from_pretrained(self.auto, self.copy_in())
        converted = gpumem.weights_of(first).buffers[0].path.parent
        swap = {"key_mapping": {"q_proj": "aside", "o_proj": "q_proj", "aside": "o_proj"}}
        outside = shutil.copytree(converted, self.disk.with_name("outside"))
        usual = self.auto.from_pretrained(outside, **swap)
        before, after = (model.model.layers[0].self_attn for model in (first, usual))
        self.assertTrue(torch.equal(before.q_proj.weight.cpu(), after.o_proj.weight))
        self.assert_same(usual, gpumem.from_pretrained(self.auto, converted, **swap))

    def test_a_pickle_runs_no_code(self):
        class Maker:
            def __reduce__(_):
                return os.mkdir, (str(self.disk),)

        path = self.mount.scratch / "pytorch_model.bin"
        for state, words in ({"w": Maker()}, "not safe"), ({"w": 1}, "dict of tensors"):
            torch.save(state, path)
            self.assertRaisesRegex(gpumem.FormatError, words, gpumem.load, path)
        self.assertEqual((False, []), (self.disk.exists(), tree(self.dev)))


class Writing(ModelCase):
    def linear(self, bound=True):
        torch.manual_seed(0)
        module = torch.nn.Linear(8, 8).to(DEVICE)
        return gpumem.bind(module, self.dev / "linear") if bound else module

    def test_every_kind_of_write_takes_a_private_copy_with_one_warning(self):
        ones = torch.ones(8, 8, device=DEVICE)
        writes = (
            "m.weight.mul_(2)",
            "m.weight += 1",
            "m.weight.data += 1",
            "m.weight[1] = 0",
            "m.weight[1].zero_()",
            "m.weight.T[2:4].zero_()",
            "m.weight.H[2:4].zero_()",
            "m.weight.mH[2:4].zero_()",
            "m.weight.hsplit(2)[1].zero_()",
            "m.weight.moveaxis(0, 1)[1].zero_()",
            "m.weight.broadcast_to(1, 8, 8).zero_()",
            "copy.copy(m.weight).zero_()",
            "copy.copy(m.weight.data).zero_()",
            "torch.nn.Parameter(m.weight).zero_()",
            "m.weight.data[1, 2] = 5",
            "m.weight.detach().view(-1)[3:].clamp_(min=0)",
            "m.weight.chunk(2)[1].fill_(3)",
            "[row.neg_() for row in m.weight]",
            "m.state_dict()['weight'].copy_(ones)",
            "m.load_state_dict({'weight': ones}, strict=False)",
            "torch.nn.init.constant_(m.weight, 4)",
            "torch.nn.init.eye_(m.weight.data)",
            "torch.add(ones, 1, out=m.weight.data)",
            "torch._foreach_add_([m.weight.data], 1)",
            "torch.nn.functional.relu(m.weight.data, inplace=True)",
        )
        self.linear()
        saved = (self.dev / "linear").read_bytes()
        for write, context in itertools.product(writes, (torch.no_grad, torch.inference_mode)):
            usual, module = self.linear(bound=False), self.linear()
            weight, earlier = module.weight, module.weight.data[1]
            with self.subTest(write), warnings.catch_warnings(record=True) as caught, context():
                warnings.simplefilter("always")
                for m in usual, module:
                    exec(write, {"m": m, "copy": copy, "torch": torch, "ones": ones})
                self.assert_same(usual, module)
                self.assertIs(weight, module.weight)
                self.assertTrue(torch.equal(earlier, weight[1]))
                self.assertEqual((["weight"], False), (self.private(module), weight.is_inference()))
                module.bias.zero_()
                self.assertEqual([gpumem.CopyWarning], [warning.category for warning in caught])
        self.assertEqual(saved, (self.dev / "linear").read_bytes())

    def test_every_method_that_pytorch_declares_a_view_is_guarded(self):
        weight = self.linear().weight
        views = {
            schema.name.removeprefix("aten::")
            for schema in torch._C._jit_get_all_schemas()
            if schema.name.startswith("aten::")
            and any(out.alias_info and not out.alias_info.is_write for out in schema.returns)
        }
        views = {name for name in views if hasattr(torch.Tensor, name) and name[0] != "_"}
        self.assertIn("narrow", views)
        itself_or_a_copy = """coalesce contiguous cpu cuda pin_memory positive resolve_conj
            resolve_neg to"""
        not_of_real_weights = """align_as align_to ccol_indices col_indices crow_indices imag
            indices real refine_names rename row_indices values"""
        left = {*itself_or_a_copy.split(), *not_of_real_weights.split()}
        self.assertEqual(set(), views - left - set(vars(type(weight))))

    def test_an_optimizer_may_write_a_parameter_that_was_given_shared_data(self):
        shared, own = self.linear(), self.linear(bound=False)
        own.weight.data = gpumem.load_safetensors(self.dev / "linear")["weight"]
        own.weight.grad = torch.ones_like(own.weight)
        with self.assertWarns(gpumem.CopyWarning):
            torch.optim.SGD([own.weight], lr=1).step()
        self.assertTrue(torch.equal(shared.weight - 1, own.weight))

    def test_reading_copying_and_compiling_leave_it_shared(self):
        module, data = self.linear(), torch.ones(2, 8, device=DEVICE)
        self.assertIs(torch.Tensor, type(module(data)))
        self.assertFalse(torch.overrides.has_torch_function((module.weight,)))
        saved = io.BytesIO()
        torch.save([module.weight, module.state_dict()], saved)
        saved.seek(0)
        self.assertIs(torch.nn.Parameter, type(torch.load(saved, weights_only=True)[0]))
        clone = copy.deepcopy(module)
        self.assertEqual(repr(clone.weight), repr(module.weight))
        clone.weight.data.zero_()
        (module.weight.T @ module.bias).sum().backward()
        self.assertIsNotNone(module.weight.grad)
        raw = gpumem.load_safetensors(self.dev / "linear")["weight"]

        def forward(x):
            return module(x) @ module.weight.T @ raw + module.bias.data[:1]

        compiled = torch.compile(forward, backend="aot_eager", fullgraph=True)
        self.assertTrue(torch.equal(forward(data), compiled(data)))
        self.assertEqual([], self.private(module))

    def test_a_write_that_cannot_be_copied_names_the_remedy(self):
        module = self.linear()
        gpumem.weights_of(module).release()
        self.assertRaisesRegex(RuntimeError, "mode='copy'", module.weight.data.zero_)
        gpumem.weights_of(module).acquire()
        with (
            unittest.mock.patch(
                "torch.UntypedStorage.clone", side_effect=RuntimeError("no memory")
            ),
            self.warns(gpumem.CopyWarning),
        ):
            self.assertRaisesRegex(RuntimeError, "mode='copy'", module.weight.data.zero_)
        self.assertEqual([], self.private(module))

    def test_an_optimizer_resumes_from_shared_state(self):
        def step(module, optimizer):
            optimizer.zero_grad()
            module(torch.ones(2, 8, device=DEVICE)).square().sum().backward()
            optimizer.step()

        for options in {}, {"foreach": True}, {"fused": True}:
            usual = self.linear(bound=False)
            first = torch.optim.AdamW(usual.parameters(), **options)
            step(usual, first)
            gpumem.save_safetensors(usual.state_dict(), self.dev / "weights")
            for number, state in first.state_dict()["state"].items():
                gpumem.save_safetensors(state, self.dev / f"{number}")
            module = gpumem.bind(self.linear(bound=False), self.dev / "weights")
            resumed = torch.optim.AdamW(module.parameters(), **options)
            state = {number: gpumem.load_safetensors(self.dev / f"{number}") for number in (0, 1)}
            resumed.load_state_dict({**first.state_dict(), "state": state})
            step(usual, first)
            with self.warns(gpumem.CopyWarning):
                step(module, resumed)
            self.assert_same(usual, module)

    def test_batch_norm_trains_on_private_buffers(self):
        transformers = tap.need("transformers")
        config = transformers.ResNetConfig(embedding_size=16, hidden_sizes=[64], depths=[1])
        usual = transformers.ResNetModel(config)
        usual.save_pretrained(self.disk)
        model = gpumem.from_pretrained(transformers.AutoModel, self.copy_in())
        images = torch.rand(2, 3, 32, 32, device=DEVICE)
        for module in usual.to(DEVICE), model:
            module.train()(images)
        torch.testing.assert_close(model.state_dict(), usual.state_dict())
        self.assertEqual([], self.private(model))

    def test_merging_a_lora_copies_only_what_it_changes(self):
        peft, merged = tap.need("peft"), []
        self.tiny().save_pretrained(self.disk)
        with self.warns(gpumem.CopyWarning):
            for model in self.tiny().to(DEVICE), gpumem.from_pretrained(self.auto, self.copy_in()):
                torch.manual_seed(1)
                lora = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
                merged.append(peft.get_peft_model(model, lora).merge_and_unload())
        self.assert_same(*merged)
        self.assertEqual(["model.layers.0.self_attn.q_proj.weight"], self.private(merged[1]))


class Binding(ModelCase):
    def test_a_module_on_the_meta_device_gets_ties_and_buffers(self):
        usual, path = self.tiny(tie_word_embeddings=True), self.dev / "new/m.safetensors"
        with torch.device("meta"):
            empty = self.tiny(tie_word_embeddings=True)
        self.assertRaisesRegex(ValueError, "meta device", gpumem.bind, empty, path)
        for module in copy.deepcopy(usual), empty, self.tiny(1, tie_word_embeddings=True):
            self.assertIs(module, gpumem.bind(module, path))
            self.assert_same(usual, module)
            self.assertEqual([], self.private(module))
            self.assertIs(module.lm_head.weight, module.model.embed_tokens.weight)
        self.assertEqual(["new/m.safetensors"], tree(self.dev))

    def test_a_mismatch_is_refused_and_changes_nothing(self):
        nn, path = torch.nn, self.dev / "m"
        gpumem.bind(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), path)
        tied = nn.Linear(4, 4)
        for layers, words in (
            ((nn.Linear(4, 4), nn.Linear(4, 5)), r"\[4, 4\] there, not \[5, 4\]"),
            ((nn.Linear(4, 4), nn.Linear(4, 4).half()), "float16"),
            ((nn.Linear(4, 4),), "has no '1.bias'"),
            ((nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4)), "lacks '2.weight'"),
            ((tied, tied), "tied"),
        ):
            weight = layers[0].weight
            self.assertRaisesRegex(ValueError, words, gpumem.bind, nn.Sequential(*layers), path)
            self.assertIs(weight, layers[0].weight)
        self.assertRaisesRegex(TypeError, "components", gpumem.bind, object(), path)
        self.assertRaisesRegex(TypeError, "plain", gpumem.bind, nn.LazyLinear(4), path)

    def check_library(self, make, modules, run):
        """``make`` gives other weights each time, so the second answer must come from the files."""
        first, second = make(), make()
        with torch.no_grad():
            expected = run(first)
            for thing in first, second:
                for name, module in modules(thing).items():
                    self.assertEqual([], self.private(gpumem.bind(module, self.dev / name)))
                torch.testing.assert_close(run(thing), expected)

    def bert(self):
        transformers = tap.need("transformers")
        words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "weights", "stay"]
        sizes = {"hidden_size": 32, "intermediate_size": 32, "vocab_size": len(words)}
        config = transformers.BertConfig(num_hidden_layers=1, num_attention_heads=2, **sizes)
        transformers.BertForSequenceClassification(config).save_pretrained(self.disk)
        vocabulary = {word: number for number, word in enumerate(words)}
        transformers.BertTokenizer(vocab=vocabulary).save_pretrained(self.disk)
        return str(self.disk)

    def test_sentence_transformers(self):
        library = tap.need("sentence_transformers")
        self.check_library(
            lambda: library.SentenceTransformer(self.bert(), device=DEVICE),
            lambda model: {"m": model},
            lambda model: model.encode("weights stay"),
        )

    def test_a_transformers_pipeline(self):
        pipeline = tap.need("transformers").pipeline
        self.check_library(
            lambda: pipeline("text-classification", self.bert(), device=DEVICE),
            lambda pipe: {"m": pipe.model},
            lambda pipe: pipe("weights stay")[0]["score"],
        )

    def test_timm(self):
        timm, images = tap.need("timm"), torch.rand(1, 3, 64, 64, device=DEVICE)
        self.check_library(
            lambda: timm.create_model("test_resnet").eval().to(DEVICE),
            lambda model: {"m": model},
            lambda model: model(images),
        )

    def test_a_diffusers_pipeline(self):
        diffusers = tap.need("diffusers")
        blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}

        def make():
            unet = diffusers.UNet2DModel(sample_size=8, block_out_channels=[32], **blocks)
            pipe = diffusers.DDIMPipeline(unet, diffusers.DDIMScheduler()).to(DEVICE)
            pipe.set_progress_bar_config(disable=True)
            return pipe

        self.check_library(
            make,
            lambda pipe: {
                k: v for k, v in pipe.components.items() if isinstance(v, torch.nn.Module)
            },
            lambda pipe: pipe(1, torch.manual_seed(0), num_inference_steps=2, output_type="np")[0],
        )


if __name__ == "__main__":
    tap.main(timeout=300)
