"""A model of every module is trained, evaluated, cast, copied, saved and loaded in any order.

Its twin gets only the training and the casts, and the two must agree bit for bit.
"""

import copy
import pickle

import pytest
import torch
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test
from torch import nn

import nnkit
from nnkit.functional.muon.orthogonalize import DEEPSEEK_STEPS
from tests.cases.case import Maker
from tests.every_module.cases import MODULES, OPTIMIZERS
from tests.every_module.harness import assert_identical, examples, randomise, state_of, through_a_file
from tests.harness import DTYPES, assert_same_bits

pytestmark = pytest.mark.usefixtures("poisoned_allocations")

VOCABULARY, WIDTH = 16, 8
FLOAT32 = tuple(f".{name}" for case in MODULES.values() for name in case.float32)


class Model(nn.Module):
    def __init__(self, sparse):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.hash = nnkit.NgramHash(VOCABULARY, 5, max_ngram=2, heads=1)
        sizes = dict.fromkeys(["head_dim", "rope_dim", "q_lora_rank", "o_lora_rank"], 4)
        self.attention = nnkit.CompressedAttention(WIDTH, 1, ratio=2, o_groups=1, window=2, **sizes)
        self.expand = nnkit.MHCExpand()
        memory = nnkit.Engram(WIDTH, self.hash.num_rows[0], max_ngram=2, heads=1, row_width=8, conv=True, sparse=sparse)
        block = nnkit.MHCBlock(nnkit.MoE(WIDTH, 8, 4, 2), WIDTH, sinkhorn_iters=2)
        self.stack = nnkit.MHCStack([memory, block], recompute=1)
        self.reduce = nnkit.MHCHead(WIDTH)
        self.lm_head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.rounded_head, self.sampler = nnkit.Int4Linear(WIDTH, VOCABULARY), nnkit.TopKSampler(9)

    def forward(self, ids, mask, document_ids):
        context = {"mask": mask, "document_ids": document_ids}
        kwargs = [{"rows": self.hash(ids, **context)[0], **context}, {"mask": mask}]
        x = self.embed(ids)
        hidden = self.reduce(self.stack(self.expand(x + self.attention(x, **context).to(x.dtype)), kwargs))
        if self.training:
            return self.lm_head(hidden)
        return self.sampler(self.rounded_head(hidden), seeds=ids, positions=document_ids, return_logprobs=True)


class Run:
    def __init__(self, model):
        self.model, self.matrices = model, list(model.stack.layers[1].sublayer.shared_experts.parameters())[:1]
        # The interpreter's time goes by rounds and products.
        quick = {"coefficients": DEEPSEEK_STEPS[:1]}
        overrides = {"*": quick, model.lm_head: None, self.matrices[0]: None, "*embed": {"steps": 3}}
        self.optimizers = [
            nnkit.HybridOptimizer(model, 0.05, max_grad_norm=None, balance_rate=0.01, overrides=overrides),
            nnkit.SinkhornOptimizer(model.lm_head.parameters(), 0.05, steps=3),
            nnkit.Muon(self.matrices, 0.05, **quick),
        ]

    def train(self, batches, autocast=False):
        self.model.train().zero_grad()
        for batch in batches:
            with torch.autocast(batch[0].device.type, torch.bfloat16, enabled=autocast):
                logits = self.model(*batch).float().flatten(0, 1)
            nn.functional.cross_entropy(logits, batch[0].flatten()).backward()
        assert all(param.grad is not None for param in self.model.parameters())
        nnkit.clip_grad_norm_(self.model.parameters(), 1.0)
        for optimizer in self.optimizers:
            optimizer.step()
            assert optimizer.skipped_steps == 0

    def state(self):
        """Read as it lies, because saving is one of the things under test."""
        own = [each.state[p] for each in self.optimizers for group in each.param_groups for p in group["params"]]
        return state_of(self.model) | {f"{at}.{key}": each[key] for at, each in enumerate(own) for key in each}


def machine_for(kernels, device):
    def batch(seed, lead=(2, 3)):
        make = Maker(lead, torch.float32, "cpu", seed)
        mask, document_ids = make.uniform(*lead) < 0.8, (make.uniform(*lead) < 0.2).cumsum(-1)
        return [each.to(device) for each in (make.integers(*lead, high=VOCABULARY), mask, document_ids)]

    seeds = st.integers(0, 2**16)
    backends = st.sampled_from(sorted({"eager", kernels}, reverse=True))

    class TrainingRun(RuleBasedStateMachine):
        @initialize(sparse=st.sampled_from([True, False]), dtype=st.sampled_from(DTYPES), seed=seeds)
        def build(self, sparse, dtype, seed):
            torch.manual_seed(seed)
            self.sparse, self.dtype, model = sparse, dtype, Model(sparse)
            randomise(model, {}, Maker((), torch.float32, "cpu", seed))
            self.first = state_of(model)
            self.run, self.twin = (Run(copy.deepcopy(model).to(device, dtype)) for _ in range(2))
            # There is then a state to lose.
            self.train([seed], autocast=False, backend="eager")

        @rule(
            seeds=st.lists(seeds, min_size=1, max_size=2),
            autocast=st.booleans(),
            backend=backends,
        )
        def train(self, seeds, autocast, backend):
            for run in (self.run, self.twin):
                with nnkit.use_backend(backend):
                    run.train([batch(seed) for seed in seeds], autocast and self.dtype == torch.float32)

        @rule(
            seed=seeds,
            context=st.sampled_from([torch.inference_mode, torch.no_grad, torch.enable_grad]),
            backend=backends,
        )
        def evaluate(self, seed, context, backend):
            models = (self.run.model.eval(), copy.deepcopy(self.twin.model).eval())
            with nnkit.use_backend(backend), context():
                assert_same_bits(*(model(*batch(seed, (1, 4))) for model in models))

        @rule(dtype=st.sampled_from(DTYPES[::-1]))
        def cast(self, dtype):
            self.dtype = dtype
            for run in (self.run, self.twin):
                run.model.to(dtype)

        @rule(pickled=st.booleans())
        def copy(self, pickled):
            self.run = pickle.loads(pickle.dumps(self.run)) if pickled else copy.deepcopy(self.run)

        @rule(into=st.sampled_from(["a new run", "the meta device", "a later step", "nothing"]))
        def save_and_load(self, into):
            weights, *states = through_a_file([each.state_dict() for each in (self.run.model, *self.run.optimizers)])
            if into == "nothing":
                return
            if into == "a later step":
                with nnkit.use_backend("eager"):
                    self.run.train([batch(0)])
                self.run.model.load_state_dict(weights)
            else:
                with torch.device("meta" if into == "the meta device" else device):
                    model = Model(self.sparse).to(self.dtype)
                model.load_state_dict(weights, assign=into == "the meta device")
                self.run = Run(model)
            for optimizer, state in zip(self.run.optimizers, states, strict=True):
                optimizer.load_state_dict(state)

        @invariant()
        def equals_its_twin(self):
            assert_identical(self.run.state(), self.twin.state())

        @invariant()
        def keeps_float32_and_integers(self):
            for key, tensor in state_of(self.run.model).items():
                if tensor.is_floating_point():
                    assert tensor.dtype == (torch.float32 if key.endswith(FLOAT32) else self.dtype), key
                elif not key.endswith("expert_counts"):
                    assert_same_bits(tensor.cpu(), self.first[key])

        def teardown(self):
            # What a load or a copy has lost may show only in the next step.
            if hasattr(self, "twin"):
                self.train([0], autocast=False, backend=kernels)
                self.equals_its_twin()

    return TrainingRun


def test_the_run_has_every_module_and_optimizer():
    run = Run(Model(sparse=True))
    assert {type(each).__name__ for each in (*run.model.modules(), *run.optimizers)} >= {*MODULES, *OPTIMIZERS}


def test_any_order(backend, device):
    chosen = examples(1, stateful_step_count=10) if backend == "eager" else examples(1 / 6, stateful_step_count=3)
    run_state_machine_as_test(machine_for(backend, device), settings=chosen)
