# One target a folder. tests/layout_test.py holds `deps` and `data` against the real imports and files.
# Third-party packages come from the Python that Bazel runs: use one with geomjax's dependencies installed.

package(default_visibility = ["//visibility:public"])

# Models and mathematics. Its __init__.py also makes the three folders below importable as geomjax.*.
py_library(
    name = "core",
    srcs = glob(["geomjax/**/*.py"]),
    imports = ["."],
)

py_library(
    name = "stats",
    srcs = glob(["stats/**/*.py"]),
    imports = ["."],
)

py_library(
    name = "checkpoints",
    srcs = glob(["checkpoints/**/*.py"]),
    data = glob(["checkpoints/*.pyi"]),
    deps = [
        ":core",
        ":stats",
    ],
)

py_library(
    name = "experiments",
    srcs = glob(["experiments/**/*.py"]),
    data = glob([
        "experiments/**/__init__.pyi",
        "experiments/flags/*",
        "experiments/scripts/*",
        "experiments/**/templates/*",
    ]),
    deps = [
        ":checkpoints",
        ":core",
        ":stats",
    ],
)

# The geomjax command. The name "geomjax" would clash with the folder.
py_binary(
    name = "cli",
    srcs = ["experiments/__main__.py"],
    legacy_create_init = False,
    main = "experiments/__main__.py",
    deps = [":experiments"],
)
