PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
READY := .venv/installed

.PHONY: run test test-slow lint

run: $(READY)
	$(BIN)/python ppo_dist_policy.py --env-id HealthGathering --num-branches 9 --decay 8 $(ARGS)

test: lint
	$(BIN)/python -m pytest --numprocesses 2 --dist worksteal

test-slow: $(READY)
	$(BIN)/python -m pytest -m slow

lint: $(READY)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/shellcheck benchmark.sh .ci/run

$(READY): requirements.txt
	test -d .venv || $(PYTHON) -m venv .venv
	@$(BIN)/python -c 'import sys; sys.exit("fewframes needs Python 3.14, and .venv has an older one: delete .venv" if sys.version_info < (3, 14) else 0)'
	$(BIN)/python -m pip install -r requirements.txt
	touch $@
