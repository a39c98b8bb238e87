"""A deep model is probed block by block."""

from dataclasses import replace

import numpy as np
import pytest

from narrowcast.graph.walk import name_of
from narrowcast.measure.noise_probes import Schedule, probe_sites
from narrowcast.measure.probe_samples import choose_probe_batches
from narrowcast.measure.sites import NoiseSite
from tests import generative_models as tiny
from tests.engine.applying import open_bench
from tests.engine.nets import WIDTH, build_case


def residual_net(depth):
    def build(net):
        x = net.rows()
        for layer in range(depth):
            hidden = net.hidden(net.op("LayerNormalization", x, net.const(np.ones(WIDTH))))
            loudness = net.const(0.1 * 3 ** (layer % 3))
            x = net.op("Add", x, net.op("Mul", net.dense(hidden), loudness))
        net.output(net.dense(x))

    return build


def sites_of(bench):
    return {
        op.name: NoiseSite(name_of(op.result), op, 1e-3) for op in bench.context.ops if op.product
    }


def gains(bench, schedule):
    batches = choose_probe_batches(bench.harness.split, 1, 1)[:4]
    harness = replace(bench.harness, store=replace(bench.harness.store, scope=None))
    found = probe_sites(harness, bench.context, schedule, batches)
    return np.array([found[name].drifts.sum() for name in schedule.sites])


def assert_like_single_probes(bench):
    sites = sites_of(bench)
    schedule = Schedule.by_blocks(sites, bench.context.network)
    assert len(schedule.probes) < 0.7 * len(sites)
    singly, by_blocks = gains(bench, Schedule(sites)), gains(bench, schedule)
    assert singly.max() > 30 * singly.min()
    assert np.quantile(np.abs(np.log(by_blocks / singly)), 0.9) < np.log(2)


def test_blocks_find_the_gains_of_single_probes(tmp_path):
    with open_bench(*build_case(residual_net(16), tmp_path)) as bench:
        assert_like_single_probes(bench)


def test_blocks_are_found_in_each_branch_of_a_decoder(tmp_path):
    folder = tiny.decoder_folder(tmp_path / "model", "merged", layers=4)
    with open_bench(folder, tiny.write_texts(tmp_path / "t.txt", 8), metric="kl") as bench:
        assert_like_single_probes(bench)


@pytest.mark.parametrize("depth", [80, 160])
def test_the_number_of_runs_does_not_grow_with_the_depth(depth, tmp_path):
    with open_bench(
        *build_case(residual_net(depth), tmp_path, samples=2), precisions="fp16"
    ) as bench:
        assert len(Schedule.by_blocks(sites_of(bench), bench.context.network).probes) <= 26
