"""The elementary functions."""

from .code import Code, Value, type_of


def apply(code: Code, op: str, *args: Value) -> Value:
    """The C library's function, a lane at a time."""
    args = tuple(code.alike(*args))
    dtype, lanes, kind = args[0].dtype, args[0].lanes, type_of(args[0].dtype)
    name = ("fmod" if op == "rem" else op) + "f" * (dtype.itemsize == 4)
    code.declarations[name] = f"declare {kind} @{name}({', '.join([kind] * len(args))}) nounwind"
    if lanes == 1:
        return code.value(f"call {kind} @{name}({', '.join(map(str, args))})", dtype, 1)
    result = Value("poison", dtype, lanes)
    for i in range(lanes):
        one = (f"{kind} {code.pure(f'extractelement {arg}, i64 {i}')}" for arg in args)
        found = code.pure(f"call {kind} @{name}({', '.join(one)})")
        result = code.value(f"insertelement {result}, {kind} {found}, i64 {i}", dtype, lanes)
    return result
