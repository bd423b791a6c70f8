#!/usr/bin/env bash
# Installs the wheel, the sdist and the last commit, each into a new environment outside the
# checkout. There it runs the README's examples and `stress --quick`.
# Arguments are further requirements, such as a smaller build of torch.
set -euo pipefail
root=$(realpath "$(dirname "$0")/../..")
python=${PYTHON:-python3}
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

"$python" -m venv tools
tools/bin/pip install --quiet build
tools/bin/python -m build --quiet --outdir dist "$root"

sed -n '/^```python/,/^```/{/^```/!p}' "$root/README.md" > example.py
grep -o '`[^`]*import [^`]*`' "$root/README.md" | tr -d '`' > imports.py
sed 's/^from sturdyloader import/from torch.utils.data import/' example.py > stock.py

for source in dist/*.whl dist/*.tar.gz "git+file://$root"; do
    echo "== $source"
    "$python" -m venv --clear environment
    environment/bin/pip install --quiet "$source" monai "$@"
    (
        PATH=$scratch/environment/bin:$PATH
        python -c "import sturdyloader; assert sturdyloader.__file__.startswith('$scratch')"
        python imports.py
        python example.py
        sturdyloader run -- python stock.py 2>&1 | tee said.txt
        grep -q "sturdyloader: active" said.txt
        sturdyloader stress --quick --html report.html
    )
done
