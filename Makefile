BIN := .venv/bin

.PHONY: types
types:
	mkdir -p build/types/afresh
	cd build/types/afresh && find . -type l -delete && ln -s ../../../afresh/* . && \
	  for part in core verifiers buffer actors learner monitor; do ln -s ../../../$$part .; done
	cd build/types && ../../$(BIN)/mypy --config-file ../../pyproject.toml -p afresh
