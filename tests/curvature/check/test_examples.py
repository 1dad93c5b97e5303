import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.checked import (
    BATCH,
    assert_healthy,
    check,
    errors,
    kinds,
    mean_error,
    network,
    normal,
    only_finding,
)

slow = pytest.mark.slow
MASK = np.arange(6) < 4
PADDED = {**{name: leaf * MASK[:, None] for name, leaf in BATCH.items()}, "mask": MASK}


def batch_norm(x):
    return (x - x.mean(axis=0)) / jnp.sqrt(x.var(axis=0) + 1e-5)


def summed_error(outputs, batch):
    return errors(outputs, batch).sum()


def masked_pair(outputs, batch):
    return jnp.sum(batch["mask"] * errors(outputs, batch)), jnp.sum(batch["mask"])


def dropout(params, batch, context):
    def drop(x):
        return jnp.tanh(x) * jax.random.bernoulli(context, 0.5, x.shape)

    return network(drop)(params, batch)


def test_padding_and_a_metric_beside_the_loss_are_no_fault():
    def loss_fn(outputs, batch):
        return masked_pair(outputs, batch), jnp.mean(outputs > 0)

    assert_healthy(check(loss_fn=loss_fn, batch=PADDED, has_aux=True))


@slow
def test_padding_with_its_mask_in_the_context_is_no_fault():
    def loss_fn(outputs, batch, context):
        return jnp.mean(context * errors(outputs, batch))

    report = check(lambda params, batch, context: network()(params, batch), loss_fn, context=MASK)
    assert not report.findings and "wrong_reduction" in kinds(report.undecided)


def test_a_masked_mean_is_told_to_return_the_pair():
    report = check(loss_fn=lambda *both: jnp.divide(*masked_pair(*both)), batch=PADDED)
    assert "(total, weight)" in only_finding(report, "wrong_reduction").message


def test_batch_norm_couples_examples_and_hides_no_other_fault():
    report = check(network(batch_norm), lambda outputs, batch: errors(outputs, batch)[:4].mean())
    ignored, coupled = report.findings
    assert (ignored.kind, ignored.examples) == ("ignored_examples", (4, 5))
    assert (coupled.kind, coupled.paths) == ("coupled_examples", ("outputs",))


@slow
def test_a_loss_that_centres_the_outputs_couples_examples():
    report = check(loss_fn=lambda outputs, batch: mean_error(outputs - outputs.mean(0), batch))
    assert only_finding(report, "coupled_examples").message.startswith("The loss is not a sum")


def test_a_term_that_reads_only_the_first_example_is_found_by_the_order():
    def loss_fn(outputs, batch):
        return mean_error(outputs, batch) + jnp.sum(outputs[0] ** 2)

    assert "order" in only_finding(check(loss_fn=loss_fn), "coupled_examples").message


@slow
def test_the_order_is_tried_also_where_the_batch_cannot_grow():
    def loss_fn(outputs, batch):
        return jnp.mean(errors(outputs, batch) * np.arange(1, 7))

    assert "coupled_examples" in kinds(check(loss_fn=loss_fn).findings)


def test_ignored_examples_are_named_where_the_outputs_have_no_rows():
    def forward(params, batch):
        return errors(network()(params, batch), batch)[::2].mean()

    report = check(forward, lambda output, batch: output)
    assert only_finding(report, "ignored_examples").examples == (1, 3, 5)


@pytest.mark.parametrize(
    ("loss_fn", "reduction", "words"),
    [
        (summed_error, "mean", 'Pass reduction="sum"'),
        pytest.param(mean_error, "sum", "Leave reduction out", marks=slow),
        (lambda outputs, batch: (mean_error(outputs, batch), len(outputs)), "mean", "sums over"),
        pytest.param(
            lambda outputs, batch: mean_error(outputs, batch) + 0.01 * jnp.sum(outputs**2),
            "mean",
            "neither",
            marks=slow,
        ),
    ],
    ids=["sum", "mean", "pair", "mixed"],
)
def test_a_reduction_other_than_the_declared_one_is_found(loss_fn, reduction, words):
    report = check(loss_fn=loss_fn, reduction=reduction)
    assert words in only_finding(report, "wrong_reduction").message


def test_dropout_with_a_declared_sum_is_healthy():
    assert_healthy(check(dropout, summed_error, context=jax.random.key(0), reduction="sum"))


@slow
def test_dropout_does_not_hide_a_sum_that_the_model_takes():
    def forward(params, batch, context):
        return summed_error(dropout(params, batch, context), batch)

    report = check(forward, lambda output, batch: output, context=jax.random.key(0))
    only_finding(report, "wrong_reduction")


@slow
def test_keys_in_the_batch_and_in_the_outputs_are_healthy():
    def forward(params, batch):
        noise = jax.vmap(lambda key: jax.random.normal(key, (2,)))(batch["keys"])
        return network()(params, batch) + noise, batch["keys"]

    batch = {**BATCH, "keys": jax.random.split(jax.random.key(0), 6), "name": "train"}
    assert_healthy(
        check(forward, lambda outputs, batch: mean_error(outputs[0], batch), batch=batch)
    )


GROUPS = {"interior": normal(7, 3), "boundary": normal(4, 3)}


def on_groups(params, batch):
    return {name: network()(params, {"x": points}) for name, points in batch.items()}


def test_groups_of_different_lengths_are_healthy():
    def loss_fn(outputs, batch):
        return jnp.mean(outputs["interior"] ** 2) + jnp.mean(outputs["boundary"] ** 2)

    assert_healthy(check(on_groups, loss_fn, batch=GROUPS))


@slow
def test_ignored_examples_are_named_with_their_group():
    def loss_fn(outputs, batch):
        return jnp.mean(outputs["interior"] ** 2) + jnp.mean(outputs["boundary"][0] ** 2)

    finding = only_finding(check(on_groups, loss_fn, batch=GROUPS), "ignored_examples")
    assert (finding.paths, finding.examples) == (("batch['boundary']",), (1, 2, 3))


def test_one_padded_graph_is_no_fault_but_cannot_be_split():
    edges = np.array([[0, 1], [1, 2], [2, 3], [3, 0], [0, 2], [5, 5], [5, 5]])

    def forward(params, batch):
        nodes = network()(params, batch)
        return nodes.at[batch["edges"][:, 1]].add(jnp.tanh(nodes[batch["edges"][:, 0]]))

    report = check(forward, masked_pair, batch={**PADDED, "edges": edges})
    assert not report.findings
    assert kinds(report.undecided) == ["coupled_examples", "wrong_reduction"]


@slow
def test_targets_outside_the_batch_leave_the_reduction_undecided():
    report = check(loss_fn=lambda outputs, batch: mean_error(outputs, BATCH))
    # They stay in place when the examples move, so the loss does depend on the order.
    assert kinds(report.findings) == ["coupled_examples"]
    assert kinds(report.undecided) == ["wrong_reduction"]
