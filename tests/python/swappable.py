# SPDX-License-Identifier: Apache-2.0
"""Swappable models, which begin their own uses. Touching unmapped weights would end the process."""

import copy
import errno
import inspect
import io
import pickle
import shutil
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import tap
from models import DEVICE, ModelCase, edit_json, hub
from rig import MIB, gpumem
from serving import check_example


class SwapCase(ModelCase):
    options = "size=16M,swap=256M,turn=0.05"

    def setUp(self):
        global torch
        super().setUp()
        torch = tap.need("torch")

    def pair(self, kind="llama", saving=None, **options):
        """A model as transformers loads it, and the same as a swappable one."""
        self.tiny(0, kind).save_pretrained(self.disk, **saving or {})
        usual = self.auto.from_pretrained(self.disk).to(DEVICE)
        return usual, gpumem.from_pretrained(self.auto, self.copy_in(), swappable=True, **options)

    def out(self, model):
        """Swap it out, which shows too that no use is left open."""
        for buffer in gpumem.weights_of(model).buffers:
            gpumem.evict(self.dev / buffer.path)
            self.assertFalse(buffer.mapped)
        return model

    def same(self, wanted, seen):
        self.assertTrue(torch.equal(wanted, seen))

    def batch_norm(self, seed):
        """Its counters misalign a file that stock safetensors writes."""
        torch.manual_seed(seed)
        model = torch.nn.Sequential(torch.nn.Linear(8, 256), torch.nn.BatchNorm1d(256))
        model(torch.rand(4, 8))
        return model.eval().to(DEVICE)


class Calls(SwapCase):
    def test_calls_of_the_model_and_its_parts(self):
        usual, model = self.pair()
        self.assertIs(type(usual), type(model))
        self.assertEqual(inspect.signature(usual.forward), inspect.signature(model.forward))
        for call in (
            lambda m: m(self.tokens).logits,
            lambda m: m.forward(self.tokens).logits,
            lambda m: m.model(self.tokens).last_hidden_state,
            lambda m: m.get_input_embeddings()(self.tokens),
            lambda m: m.generate(self.tokens, max_new_tokens=3),
        ):
            self.same(call(usual), call(self.out(model)))

    def test_generate_is_one_use_and_errors_leak_none(self):
        _, model = self.pair()
        weights = gpumem.weights_of(model)

        def between_steps(*_):
            with self.fails(errno.EDEADLK):
                weights.release()
            raise KeyboardInterrupt

        with self.assertRaises(KeyboardInterrupt):
            model.generate(self.tokens, max_new_tokens=3, logits_processor=[between_steps])
        self.assertRaises(TypeError, model, "text")
        weights.release()
        with self.fails(errno.ENXIO):
            model(self.tokens)

    def test_a_streamers_thread_goes_on_while_the_reader_holds_a_recalled_model(self):
        usual, model = self.pair()
        rival = gpumem.attach(self.put("rival", bytes(16 * MIB)), swappable=True)
        with ThreadPoolExecutor(2) as threads, gpumem.use(model):
            threads.submit(rival.read, 1)
            self.eventually(lambda: self.mount.stat("recalls"))
            seen = threads.submit(model.generate, self.tokens, max_new_tokens=2).result(60)
        self.same(usual.generate(self.tokens, max_new_tokens=2), seen)

    def test_parameters_and_tensors_outside_a_use(self):
        usual, model = self.pair()
        ones = torch.ones(64, 32, device=DEVICE)
        for action in (
            lambda p: p.sum(),
            lambda p: p * 2,
            lambda p: (3 * ones) / p,
            lambda p: ones @ p.T,
            lambda p: p[[1, 2]],
            lambda p: torch.cat([p.data, p.detach()]),
            lambda p: p.to(torch.float64),
            lambda p: torch.tensor(p.tolist()),
            lambda p: torch.tensor(p.detach().cpu().numpy()),
            copy.deepcopy,
        ):
            self.same(action(usual.lm_head.weight), action(self.out(model).lm_head.weight))
        self.assertEqual(str(usual.lm_head.weight.data), str(self.out(model).lm_head.weight.data))
        self.assertIn("Parameter containing", repr(self.out(model).lm_head.weight))
        self.same(usual.lm_head.weight, gpumem.weights_of(self.out(model))["lm_head.weight"])
        with gpumem.use(self.out(model).lm_head.weight):
            self.same(usual.lm_head.weight, model.lm_head.weight)

    def test_copies_pickles_and_saves(self):
        self.tiny(tie_word_embeddings=True).save_pretrained(self.disk)
        usual = self.auto.from_pretrained(self.disk).to(DEVICE)
        model = gpumem.from_pretrained(self.auto, self.copy_in(), swappable=True)
        for clone in (copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))):
            twin = clone(self.out(model))
            self.same(usual(self.tokens).logits, twin(self.tokens).logits)
            self.assertEqual(list(vars(usual)), list(vars(twin)))
        self.assertNotIn(b"gpumem._", pickle.dumps(model))
        self.out(model).save_pretrained(self.mount.scratch / "saved")
        self.assert_same(usual, self.auto.from_pretrained(self.mount.scratch / "saved").to(DEVICE))
        state, stock, file = model.state_dict(), tap.need("safetensors.torch"), io.BytesIO()
        self.out(model)
        torch.save(state, file)
        loaded = torch.load(io.BytesIO(file.getvalue()))
        self.assertEqual(*(loaded[k].data_ptr() for k in loaded if "embed" in k or "head" in k))
        del state["lm_head.weight"]
        self.out(model)
        written = stock.load(stock.save(state))
        self.out(model)
        gpumem.save_safetensors(state, self.dev / "again")
        for name, again in gpumem.load_safetensors(self.dev / "again").items():
            for seen in (loaded[name], written[name].to(DEVICE), again):
                self.same(usual.state_dict()[name], seen)

    def test_writes_and_casts_take_private_copies(self):
        usual, model = self.pair()
        with self.warns(gpumem.CopyWarning):
            self.out(model).lm_head.weight.mul_(2)
        usual.lm_head.weight.data.mul_(2)
        self.same(usual(self.tokens).logits, self.out(model)(self.tokens).logits)
        self.tiny(1).save_pretrained(self.disk)
        gpumem.load(self.disk, self.dev / "model")
        with self.fails(errno.ENOTSUP, "lm_head.weight"):
            gpumem.weights_of(model).reload()
        self.same(usual.double()(self.tokens).logits, model.double()(self.tokens).logits)

    def test_backward_passes_with_peft_and_checkpointing(self):
        peft = tap.need("peft")
        usual, model = self.pair()
        gradients = []
        for base in (usual, model):
            torch.manual_seed(1)
            config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
            wrapped = peft.get_peft_model(base, config).train()
            for reentrant in (None, False, True):
                if reentrant is not None:
                    base.gradient_checkpointing_enable({"use_reentrant": reentrant})
                logits = wrapped(self.tokens, use_cache=False).logits
                logits /= 2
                self.out(model)
                logits.sum().backward()
            gradients.append(
                torch.cat([p.grad.ravel() for p in wrapped.parameters() if p.requires_grad])
            )
        self.same(*gradients)
        self.out(model)
        with gpumem.use(wrapped):
            self.assertTrue(gpumem.weights_of(model).buffers[0].mapped)

    def test_a_backward_pass_that_fails_or_is_outdated_leaves_no_use(self):
        path, x = self.dev / "bn", torch.rand(2, 8, device=DEVICE, requires_grad=True)
        model = gpumem.bind(self.batch_norm(0), path, swappable=True)
        failing = x.register_hook(lambda _: 1 / 0)
        self.assertRaises(ZeroDivisionError, model(x).sum().backward)
        failing.remove()
        loss = self.out(model)(x).sum()
        gpumem.save_safetensors(self.batch_norm(1).state_dict(), path)
        gpumem.weights_of(model).reload()
        self.assertRaisesRegex(RuntimeError, "reloaded", loss.backward)
        gpumem.weights_of(model).release()

    def test_backward_passes_through_operations_on_the_weights(self):
        usual, x = self.batch_norm(0), torch.rand(2, 8, device=DEVICE)
        model = gpumem.bind(self.batch_norm(0), self.dev / "bn", swappable=True)
        for module in usual, model:
            loss = module(x).sum() + sum(p.pow(2).sum() for p in module.parameters())
            self.out(model)
            loss.backward()
        self.same(usual[0].weight.grad, model[0].weight.grad)
        tensor = gpumem.weights_of(model)["0.weight"]
        loss = torch.nn.functional.linear(x.requires_grad_(), tensor).sum()
        self.out(model)
        loss.backward()
        self.assertTrue(torch.allclose(usual[0].weight.sum(0), x.grad[0], atol=1e-4))

    def test_an_optimizer_writes_to_a_writable_file(self):
        usual, model = self.pair(mode="write")
        for module in usual, model.requires_grad_():
            optimizer = torch.optim.SGD(module.parameters(), 0.1, weight_decay=0.1, foreach=True)
            module(self.tokens).logits.sum().backward()
            self.out(model)
            optimizer.step()
            self.assertRaises(ZeroDivisionError, optimizer.step, lambda: 1 / 0)
        self.out(model)
        self.assert_same(usual, self.auto.from_pretrained(self.dev / "model").to(DEVICE))

    def test_generators_later_hooks_and_outputs_that_are_views(self):
        class Table(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.rows = torch.nn.Parameter(torch.arange(1024.0), False)

            def forward(self):
                return torch.narrow(self.rows, 0, 1, 2)

            def sums(self, start):
                while start is not None:
                    start = yield start + torch.sum(self.rows).item()
                return "end"

        model = gpumem.bind(torch.nn.Sequential(Table()), self.dev / "table", swappable=True)
        view, sums, seen = model[0](), model[0].sums(1), []
        for sent, wanted in (None, 523777), (2, 523778):
            self.out(model)
            self.assertEqual(wanted, sums.send(sent))
        self.assertRaisesRegex(StopIteration, "end", sums.send, None)
        self.out(model)
        self.assertEqual([1, 2], view.tolist())
        model[0].register_forward_pre_hook(lambda part, _: seen.append(torch.max(part.rows)))
        self.out(model)[0]()
        self.assertEqual([1023], seen)

    def test_a_use_finds_the_memory_that_a_model_has_now(self):
        def check(model, *files):
            for file in files:
                gpumem.evict(self.dev / file)
            with gpumem.use(model):
                self.assertEqual({"resident"}, {gpumem.stat(self.dev / f).state for f in files})

        model = self.batch_norm(0)
        check(gpumem.bind(model[0], self.dev / "part", swappable=True), "part")
        check(gpumem.bind(model, self.dev / "whole", swappable=True), "whole")
        check(model[0], "whole")
        head = gpumem.bind(torch.nn.Linear(256, 8), self.dev / "head", swappable=True)
        check(model, "whole")
        check(model.append(head), "whole", "head")
        (weights := gpumem.weights_of(model)).close()
        check(model, "whole", "head")
        self.assertRaisesRegex(ValueError, "closed", gpumem.use, weights)

    def test_weights_for_another_config_are_refused(self):
        usual, model = self.pair()
        self.tiny(1, rms_norm_eps=0.5).save_pretrained(self.disk)
        gpumem.load(self.disk, self.dev / "model")
        with self.fails(errno.EINVAL, "'rms_norm_eps' is 0.5"):
            gpumem.weights_of(model).reload()
        self.assert_same(usual, model)
        (new := self.tiny(2, use_cache=False, pad_token_id=3)).save_pretrained(self.disk)
        gpumem.load(self.disk, self.dev / "model")
        gpumem.weights_of(model).reload()
        self.assert_same(new, model)

    def test_compiled_code(self):
        usual, x, graphs = self.batch_norm(0), torch.rand(2, 8, device=DEVICE), []
        model = gpumem.bind(self.batch_norm(0), self.dev / "bn", swappable=True)

        def backend(graph, _):
            graphs.append(graph)
            return graph

        def function(x):
            return model(x + 0)

        for compiled in (
            torch.compile(model, backend=backend),
            torch.compile(function, backend=backend),
        ):
            with gpumem.use(model):
                self.same(usual(x), compiled(x))
            for _ in range(2):
                self.out(model)
                self.same(usual(x), compiled(x))
        self.assertRegex(graphs[0].code, "(?s)linear.*batch_norm")
        with gpumem.use(model):
            whole = torch.compile(lambda x: model(x), backend="eager", fullgraph=True)
            self.same(usual(x), whole(x))

    def test_a_pipeline(self):
        usual, model = self.pair()
        pipeline = tap.need("transformers").pipeline
        pipe = pipeline("text-generation", model, tokenizer=tokenizer(), device=DEVICE)
        self.assertFalse(gpumem.weights_of(model).buffers[0].mapped)
        with gpumem.use(pipe):
            self.same(usual.lm_head.weight, model.lm_head.weight)
        self.out(model)
        self.assertIn("Once", pipe("Once", max_new_tokens=2)[0]["generated_text"])


class Routes(SwapCase):
    def routes(self):
        """The kind of model, how to save it and how to load it."""
        return {
            "plain": ("llama", {}, {}),
            "shards": ("llama", {"max_shard_size": "20KB"}, {}),
            "cast": ("llama", {}, {"dtype": torch.bfloat16}),
            "fused": ("mixtral", {}, {}),
            "writable": ("llama", {}, {"mode": "write"}),
        }

    def check_route(self, kind, saving, options):
        def publish(seed):
            shutil.rmtree(self.disk, ignore_errors=True)
            self.tiny(seed, kind).save_pretrained(self.disk, **saving)
            gpumem.load(self.disk, self.dev / "model")
            usual = self.auto.from_pretrained(self.disk, dtype=options.get("dtype"))
            return usual.to(DEVICE)(self.tokens).logits

        wanted = publish(0)
        gpumem.from_pretrained(self.auto, self.dev / "model", swappable=True, **options)
        with gpumem.attach(self.put("hog", bytes(16 * MIB))):
            how = {"swappable": True, "follow": True, **options}
            model = gpumem.from_pretrained(self.auto, self.dev / "model", **how)
        self.same(wanted, model(self.tokens).logits)
        self.same(publish(1), model(self.tokens).logits)
        self.assertEqual([], self.private(model))

    def test_each_loads_without_room_and_follows(self):
        for name, route in self.routes().items():
            with self.subTest(name):
                self.check_route(*route)
            shutil.rmtree(self.dev / "model")

    def test_tied_weights_that_are_stored_twice_are_compared_without_room(self):
        saved = self.tiny()
        saved.lm_head.weight.data.copy_(saved.model.embed_tokens.weight)
        saved.save_pretrained(self.disk)
        edit_json(self.disk / "config.json", tie_word_embeddings=True)
        path = self.copy_in()
        with gpumem.attach(self.put("hog", bytes(16 * MIB))):
            model = gpumem.from_pretrained(self.auto, path, swappable=True, timeout=0)
        self.assertIs(model.lm_head.weight, model.model.embed_tokens.weight)
        self.same(saved.to(DEVICE)(self.tokens).logits, model(self.tokens).logits)

    def test_a_conversion_that_finds_no_room_is_private_and_is_reloaded(self):
        self.tiny().save_pretrained(self.disk)
        path = self.copy_in()
        with gpumem.attach(self.put("hog", bytes(16 * MIB))), self.warns(gpumem.CopyWarning):
            model = gpumem.from_pretrained(self.auto, path, dtype=torch.bfloat16, swappable=True)
        self.tiny(1).save_pretrained(self.disk)
        gpumem.load(self.disk, path)
        self.assertTrue(gpumem.weights_of(model).reload())
        self.assert_same(self.auto.from_pretrained(self.disk, dtype=torch.bfloat16), model)

    def test_a_name_is_loaded_while_a_busy_lease_has_the_device(self):
        usual, stop = self.tiny(), threading.Event()
        usual.save_pretrained(self.disk)
        hub.publish("owner/swappable", self.disk)
        busy = gpumem.attach(self.put("busy", bytes(16 * MIB)), swappable=True)

        def work():
            while not stop.is_set():
                with gpumem.use(busy):
                    stop.wait(0.01)

        with ThreadPoolExecutor(1) as threads:
            worker = threads.submit(work)
            try:
                self.eventually(lambda: busy.mapped)
                model = gpumem.from_pretrained(self.auto, "owner/swappable", swappable=True)
                self.same(usual.to(DEVICE)(self.tokens).logits, model(self.tokens).logits)
            finally:
                stop.set()
        worker.result()

    def test_buffers_and_aligned_copies_need_no_room_and_follow(self):
        path, x = self.dev / "bn.safetensors", torch.rand(2, 8, device=DEVICE)

        def publish(seed):
            usual = self.batch_norm(seed)
            data = tap.need("safetensors.torch").save(usual.state_dict(), {"seed": "x" * 8 * seed})
            self.put("new", data).rename(path)
            return usual(x)

        wanted = publish(0)
        gpumem.load_safetensors(path).close()
        with gpumem.attach(self.put("hog", bytes(16 * MIB))):
            model = gpumem.bind(self.batch_norm(9), path, True, timeout=0.01, follow=True)
            with self.fails(errno.ENOSPC):
                model(x)
        self.assertIn(".aligned", str(gpumem.weights_of(model).buffers))
        self.same(wanted, model(x))
        self.same(publish(1), model(x))


def tokenizer(size=64):
    tokenizers = tap.need("tokenizers")
    words = [
        "?",
        "The",
        "capital",
        "of",
        "France",
        "is",
        "Once",
        "upon",
        "a",
        "time",
        "To",
        "be",
        "or",
        "not",
        "to",
    ]
    words += [f"w{number}" for number in range(len(words), size)]
    made = tokenizers.Tokenizer(tokenizers.models.WordLevel(dict(zip(words, range(size))), "?"))
    made.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return tap.need("transformers").PreTrainedTokenizerFast(tokenizer_object=made)


class Example(SwapCase):
    options = "size=8M,swap=256M,turn=0.05"

    def test_seven_architectures_of_over_2_5_times_the_device(self):
        sources = {}
        for kind in ("llama", "gpt2", "gpt_neox", "mistral", "opt", "phi", "mixtral"):
            model = self.tiny(0, kind, tie_word_embeddings=False, max_position_embeddings=64)
            model.resize_token_embeddings(12000, mean_resizing=False)
            model.save_pretrained(self.disk / kind)
            tokenizer(model.config.vocab_size).save_pretrained(self.disk / kind)
            sources[str(gpumem.load(self.disk / kind))] = self.disk / kind
        size = sum(file.stat().st_size for file in self.disk.glob("*/*.safetensors"))
        self.assertGreaterEqual(size, 2.5 * self.mount.stat("limit_bytes"))
        check_example(self, sources)


if __name__ == "__main__":
    warnings.filterwarnings("error", "not following")
    tap.main()
