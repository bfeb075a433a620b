"""A forked child goes on working, whatever threads its parent has used."""

import json
import multiprocessing
import threading
import time

import numba
import numpy as np
import torch
from numba.extending import intrinsic

import embedloom as el
from embedloom.kernels.cpu.jit import kernel
from tests.processes import ROOT, alone

EXPORT = ROOT / "tests/release/formats/export-1"


def assert_works_in_a_child(function):
    child = multiprocessing.get_context("fork").Process(target=function)
    child.start()
    child.join(60)
    status = child.exitcode
    child.kill()
    assert status == 0, "it hangs" if status is None else "it fails"


def predict_before_and_after_a_fork():
    torch.set_num_threads(2)
    stored = json.loads((EXPORT / "expected.json").read_text())
    rows = {name: values * 4000 for name, values in stored.items()}
    opened = el.Predictor(EXPORT / "export")
    scores = opened.predict(rows)

    def predict():
        assert torch.get_num_threads() == 2
        np.testing.assert_array_equal(el.Predictor(EXPORT / "export").predict(rows), scores)
        np.testing.assert_array_equal(opened.predict(rows), scores)

    assert_works_in_a_child(predict)
    predict()


def test_a_forked_worker_predicts_with_its_parents_predictor_and_with_its_own():
    alone(predict_before_and_after_a_fork)


def train_in_a_child_and_a_grandchild():
    torch.set_num_threads(2)

    def train():
        table, ids = el.Embedding(16, name="user"), torch.arange(50_000)
        optimizer, before = el.optim.SGD(table, lr=0.5), table(ids)
        before.sum().backward()
        optimizer.step()
        assert torch.equal(table(ids), before - 0.5)

    def train_and_fork():
        train()
        assert_works_in_a_child(train)

    train()
    assert_works_in_a_child(train_and_fork)


def test_forked_processes_train_on_several_threads():
    alone(train_in_a_child_and_a_grandchild)


def fork_while_a_thread_compiles():
    compiling = threading.Event()

    @intrinsic
    def slow_to_compile(context, value):
        compiling.set()
        time.sleep(0.3)
        return value(value), lambda context, builder, signature, values: values[0]

    def slow(value):
        return slow_to_compile(value)

    def double(value):
        return 2 * value

    def compile_another():
        assert kernel(double)(21) == 42

    threading.Thread(target=numba.njit(slow), args=[1]).start()
    compiling.wait()
    assert_works_in_a_child(compile_another)


def test_a_child_compiles_though_another_thread_was_compiling_at_the_fork():
    alone(fork_while_a_thread_compiles)
