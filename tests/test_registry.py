import pytest

import modtrain as mx


def made(mx):
    class Shape:
        def __init__(self, sides=0):
            self.sides = sides

    register, alias, create = (
        getattr(mx.registry, f"get_{kind}_func")(Shape, "shape")
        for kind in ("register", "alias", "create")
    )
    alias("Box", "block")(register(type("Square", (Shape,), {})))
    shapes = [
        create("square", 1),
        create("BOX", sides=2),
        create(shape="block", sides=3),
        create({"shape": "box", "sides": 4}),
        create('["square", {"sides": 5}]'),
        create(Shape(6)),
    ]
    return [(type(each).__name__, each.sides) for each in shapes], [
        *mx.registry.get_registry(Shape)
    ]


def test_a_family_of_ones_own_is_made_by_name_as_in_mxnet(mxnet):
    assert made(mx) == made(mxnet)


def test_it_reaches_the_built_in_families():
    assert mx.registry.get_registry(mx.init.Initializer)["xavier"] is mx.init.Xavier
    with pytest.raises(ValueError, match=r"unknown measure 'acuracy'.* accuracy"):
        mx.registry.get_create_func(mx.metric.EvalMetric, "measure")("acuracy")
