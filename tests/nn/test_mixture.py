import copy
import warnings

import pytest
import torch

import pyroem
from pyroem.nn import Mixture
from tests.helpers import assert_same_mixture, make_blobs, make_mixture

X = torch.tensor(make_blobs()[0], dtype=torch.float32)


@pytest.mark.parametrize("tied_variance", [False, True])
def test_from_fit_matches_the_fit_and_sgd_recovers_it_after_perturbation(tied_variance, device):
    x = X.to(device)
    fit = pyroem.fit(x, pyroem.MixtureModel(3, tied_variance))
    module = Mixture.from_fit(fit)
    torch.testing.assert_close(module(x), fit.log_prob(x))
    module.means.data += 1
    optimizer = torch.optim.SGD(module.parameters(), lr=1)
    for _ in range(100):
        optimizer.zero_grad()
        module(x).mean().neg().backward()
        optimizer.step()
    assert_same_mixture(module.distribution(), fit.mixture, 1e-3)


def test_state_dict_deepcopy_and_dtype_casts_preserve_log_prob():
    module, restored = Mixture.from_fit(pyroem.fit(X, 3)), Mixture(3, 2)
    expected = module(X)
    restored.load_state_dict(module.state_dict())
    torch.testing.assert_close(restored(X), expected, rtol=0, atol=0)
    torch.testing.assert_close(copy.deepcopy(module)(X), expected, rtol=0, atol=0)
    torch.testing.assert_close(module.to(torch.float64)(X), expected.double(), rtol=1e-5, atol=1e-5)
    torch.testing.assert_close(module.half()(X.half()), expected, rtol=0, atol=0.03)


@pytest.mark.parametrize("row_count", [600, 20_000])
def test_autocast_does_not_reduce_precision(row_count):
    module, layer, x = Mixture(3, 8), torch.nn.Linear(2, 8), torch.randn(row_count, 2)
    with torch.autocast("cpu"):
        embeddings = layer(x)
        actual = module(embeddings)
        actual.mean().backward()
    torch.testing.assert_close(actual, module(embeddings.float()), rtol=0, atol=0)
    assert layer.weight.grad.abs().min() > 0


def test_fullgraph_compile_matches_eager_gradients():
    module, x = Mixture.from_fit(pyroem.fit(X, 3)), (X + 1).requires_grad_()
    compiled = torch.compile(module, backend="aot_eager", fullgraph=True)
    inputs = [x, *module.parameters()]
    expected = torch.autograd.grad(module(x).square().mean(), inputs)
    actual = torch.autograd.grad(compiled(x).square().mean(), inputs)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("create_graph", [False, True])
def test_empty_input_has_zero_gradients(create_graph):
    module, x = pyroem.nn.Mixture(3, 2), torch.empty(0, 2, requires_grad=True)
    gradients = torch.autograd.grad(module(x).sum(), [x, *module.parameters()], create_graph=create_graph)
    assert [gradient.shape for gradient in gradients] == [(0, 2), (3,), (3, 2), (3,)]
    for gradient in gradients:
        torch.testing.assert_close(gradient, torch.zeros_like(gradient), rtol=0, atol=0)


X_WITH_OUTLIERS = torch.cat([X, torch.tensor([[900.0, -700], [-800, 600], [500, 1000]])])


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("has_outliers", [False, True])
def test_checkpoint_loads_whether_or_not_the_data_had_outliers(has_outliers, background, device):
    x = X_WITH_OUTLIERS.to(device)
    fit = pyroem.fit(x if has_outliers else X.to(device), 3)
    assert (fit.mixture.background is not None) == has_outliers
    network = torch.nn.Sequential(Mixture(3, 2, background=background, device=device))
    parameters = list(network.parameters())
    network.load_state_dict(torch.nn.Sequential(Mixture.from_fit(fit)).state_dict())
    torch.testing.assert_close(network(x), fit.log_prob(x))
    assert list(map(id, network.parameters())) == list(map(id, parameters))


@pytest.mark.parametrize("background", [False, True])
def test_checkpoint_of_version_0_1_loads_and_replaces_the_background(background):
    module = Mixture(3, 2, background=background)
    module.initialize_parameters(X_WITH_OUTLIERS)
    state = {"logits": torch.zeros(3), "means": X[:3], "log_variances": torch.zeros(3)}
    module.load_state_dict(state)
    torch.testing.assert_close(module(X), make_mixture(X[:3], dtype=torch.float32).log_prob(X))
    assert list(state) == ["logits", "means", "log_variances"]


@pytest.mark.parametrize("tied_variance", [False, True])
def test_initialize_parameters_keeps_the_parameter_objects_and_reset_undoes_it(tied_variance):
    module = Mixture(3, 2, tied_variance)
    expected_state, parameters = copy.deepcopy(module.state_dict()), list(module.parameters())
    fit = module.initialize_parameters(X_WITH_OUTLIERS.clone().requires_grad_(), seed=0)
    torch.testing.assert_close(module(X_WITH_OUTLIERS), fit.log_prob(X_WITH_OUTLIERS))
    torch.testing.assert_close(module.predict(X), fit.predict(X))
    assert list(map(id, module.parameters())) == list(map(id, parameters))
    torch.manual_seed(0)
    module.reset_parameters()
    torch.testing.assert_close(module.state_dict(), expected_state)
    assert module.distribution().background is None
    with pytest.raises(ValueError, match=r"rows of shape \(N, 2\)"):
        module.initialize_parameters(X[:, :1])


def test_fit_starts_from_a_module():
    module = Mixture.from_fit(pyroem.fit(X, 3))
    assert_same_mixture(pyroem.fit(X, 3, pyroem.EM(0, 0), start=module).mixture, module.distribution())


def test_fit_in_a_compiled_function_is_one_graph_break():
    def compute_loss(x):
        fit = pyroem.fit(2 * x, 3, seed=0, differentiable=True)
        return fit.mixture.variances.sum() * x.std()

    graphs, x = [], X.clone().requires_grad_()
    compiled = torch.compile(compute_loss, backend=lambda graph, _: graphs.append(graph) or graph)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The .grad attribute")  # from torch's inspection of any non-leaf input
        actual = torch.autograd.grad(compiled(x), x)
    torch.testing.assert_close(actual, torch.autograd.grad(compute_loss(x), x))
    assert len(graphs) == 2, graphs
