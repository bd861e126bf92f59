"""The contract for `lint-imports` that sees what its own cannot: modules named in strings."""

import ast
from pathlib import Path

from importlinter import Contract, ContractCheck, fields, output
from importlinter.application import contract_utils

# Their strings are names for people and pickles, and import nothing.
LABELLING = ("exported_by", "getLogger")


class NamedModules(Contract):
    """Only the strings in `allowed` and `allowed_upwards` name a module of ours, and no module is
    in a circle when those in `allowed` count as imports. An entry is `importer -> named`, where a
    name that an f-string builds reads `*`. The imports in `ignored_imports` make no circle.
    """

    allowed = fields.SetField(subfield=fields.StringField())
    allowed_upwards = fields.SetField(subfield=fields.StringField())
    ignored_imports = fields.SetField(subfield=fields.ImportExpressionField(), required=False)

    def check(self, graph, verbose):
        (package,) = self.session_options["root_packages"]
        contract_utils.remove_ignored_imports_and_report(
            graph, self.ignored_imports, contract_utils.AlertLevel.ERROR
        )
        unused, problems = self.allowed | self.allowed_upwards, []
        for file in sorted(Path(package).rglob("*.py")):
            importer = ".".join(file.with_suffix("").parts).removesuffix(".__init__")
            for line, name in named_modules(ast.parse(file.read_bytes()), package, graph.modules):
                entry = f"{importer} -> {name}"
                unused -= {entry}
                if entry not in self.allowed | self.allowed_upwards:
                    problems.append(f"{file}:{line} names {name} in a string; import it instead")
                elif entry in self.allowed and name != "*":
                    graph.add_import(importer=importer, imported=name)
        problems += [f"{entry} is allowed, but no string names it" for entry in sorted(unused)]
        problems += [f"a circle: {' -> '.join(circle)}" for circle in circles(graph)]
        return ContractCheck(kept=not problems, metadata={"problems": problems})

    def render_broken_contract(self, check):
        for problem in check.metadata["problems"]:
            output.print_error(problem, bold=False)


def named_modules(node, package, modules):
    """The line and the module of each string under `node` that names one inside `package`."""
    if isinstance(node, ast.Call) and ast.unparse(node.func).endswith(LABELLING):
        return
    if isinstance(node, ast.JoinedStr):
        text = ast.unparse(node)[2:-1]
        if text.startswith((f"{package}.", "{__name__}.", "{__package__}.")) and " " not in text:
            yield node.lineno, "*"
        return
    value = node.value if isinstance(node, ast.Constant) else None
    if value in modules and value.startswith(f"{package}."):
        yield node.lineno, value
    for child in ast.iter_child_nodes(node):
        yield from named_modules(child, package, modules)


def circles(graph):
    """Also those through a package's `__init__`, which are not between siblings."""
    seen = set()
    for module in sorted(graph.modules):
        for imported in sorted(graph.find_modules_directly_imported_by(module) - {module}):
            chain = graph.find_shortest_chain(imported, module)
            if chain and frozenset(chain) not in seen:
                seen.add(frozenset(chain))
                yield (module, *chain)
