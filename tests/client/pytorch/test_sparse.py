"""Sparse tensors, held against the CPU."""

import io

import pytest

import neargpu

torch = pytest.importorskip("torch")
nn = torch.nn

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")

LAYOUTS = [torch.sparse_coo, torch.sparse_csr, torch.sparse_csc]


def matrix(rows, columns):
    dense = torch.randn(rows, columns, dtype=torch.float64)
    return dense * (dense.abs() > 0.7)


def agree(work, cuda, here=()):
    """Only the operators in `here` may run on this machine."""

    def on(device):
        torch.manual_seed(0)
        results = work(device)
        assert {each.device for each in results} == {torch.device(device)}
        return [(each.layout, each.detach().cpu().to_dense()) for each in results]

    def local():
        return {each.name: each.calls for each in neargpu.report().local_operators}

    before = local()
    for (layout, values), (wanted_layout, wanted) in zip(on(cuda), on("cpu"), strict=True):
        assert layout == wanted_layout
        torch.testing.assert_close(values, wanted)
    assert {name for name, calls in local().items() if calls != before.get(name)} == set(here)


@pytest.mark.parametrize("layout", LAYOUTS[:2])
def test_a_product_and_both_of_its_gradients(cuda, layout):
    def work(device):
        sparse = matrix(5, 4).to_sparse(layout=layout).to(device).requires_grad_()
        dense = matrix(4, 3).to(device).requires_grad_()
        result = torch.sparse.mm(sparse, dense)
        result.backward(matrix(5, 3).to(device))
        return result, sparse.grad, dense.grad

    agree(work, cuda)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_other_products_conversions_and_copies(cuda, layout):
    def work(device):
        sparse, dense = matrix(4, 4).to_sparse(layout=layout).to(device), matrix(4, 4).to(device)
        products = (
            sparse @ dense,
            dense @ sparse,
            sparse.t() @ dense,
            torch.addmm(dense, sparse, dense, beta=2, alpha=3),
        )
        conversions = sparse.to_dense(), sparse.to_sparse(), sparse.to_sparse_csr(), dense.to_sparse_csr()
        return *products, *conversions, sparse.float(), sparse.clone(), -sparse, sparse.relu(), dense.to_sparse(1)

    agree(work, cuda)


def test_repeated_entries_add_up_and_a_large_product_goes_in_pieces(cuda, monkeypatch):
    monkeypatch.setattr("neargpu.client.pytorch.dispatch.sparse_math._GATHERED", 8)

    def work(device):
        indices, values = torch.randint(3, (2, 20)).to(device), torch.randn(20).to(device)
        sparse, dense = torch.sparse_coo_tensor(indices, values), torch.randn(3, 3).to(device)
        merged = sparse.coalesce()
        sums = dense + sparse, dense - sparse, sparse + merged, sparse * 2, sparse / 2, sparse.sum()
        return merged.indices(), merged.values(), sparse @ dense, sparse @ dense[0], dense.sparse_mask(merged), *sums

    agree(work, cuda)


@pytest.mark.parametrize("layer", [nn.Embedding, nn.EmbeddingBag])
@pytest.mark.parametrize(
    "optimizer", [torch.optim.SparseAdam, torch.optim.Adagrad, lambda weights: torch.optim.SGD(weights, 0.1, 0.9)]
)
def test_sparse_embeddings_train(cuda, layer, optimizer):
    def work(device):
        model = layer(10, 3, sparse=True, padding_idx=0).to(device)
        stepper = optimizer(model.parameters())
        for _ in range(3):
            stepper.zero_grad()
            for _ in range(2):
                model(torch.randint(10, (2, 4)).to(device)).square().sum().backward()
            stepper.step()
        return model.weight, model.weight.grad

    agree(work, cuda)


def test_any_other_operator_runs_on_this_machine(cuda):
    def work(device):
        sparse = matrix(3, 3).to_sparse().to(device)
        return torch.sparse.softmax(sparse, 1), sparse.clone().mul_(matrix(3, 3).to_sparse().to(device))

    agree(work, cuda, here={"aten::_sparse_softmax", "aten::mul_"})


@pytest.mark.parametrize("layout", LAYOUTS)
def test_it_is_saved_loaded_and_printed(cuda, layout):
    host = matrix(3, 3).to_sparse(layout=layout)
    torch.save(host.to(cuda), file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()))
    assert (loaded.device, loaded.layout) == (cuda, layout) and loaded.cpu().to_dense().equal(host.to_dense())
    assert "device='cuda:0'" in repr(loaded)


def test_mistakes_are_raised(cuda):
    sparse = torch.eye(3).to_sparse().to(cuda)
    with pytest.raises(RuntimeError, match="same device"):
        sparse @ torch.ones(3, 3)
    with pytest.raises(RuntimeError, match="size"):
        sparse @ torch.ones(2, 3, device=cuda)
    with pytest.raises(RuntimeError, match="size is inconsistent"):
        torch.sparse_coo_tensor([[0, 5]], [1.0, 2.0], (3,), device=cuda, check_invariants=True)


def test_a_product_that_takes_maxima_has_gradients(cuda):
    def work(device):
        dense = matrix(4, 3).to(device).requires_grad_()
        torch.sparse.mm(matrix(5, 4).to_sparse_csr().to(device), dense, "amax").sum().backward()
        return [dense.grad]

    agree(work, cuda, here={"aten::_sparse_mm_reduce_impl", "aten::_sparse_mm_reduce_impl_backward"})
