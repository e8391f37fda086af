name: build

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:

permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Lint and test
        run: .ci/run

  image:
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        target: [cpu, cuda]
    env:
      TARGET: ${{ matrix.target }}
    steps:
      - uses: actions/checkout@v4
      - name: Make room for CUDA
        if: matrix.target == 'cuda'
        run: sudo rm -rf /usr/share/dotnet /usr/local/lib/android /opt/ghc /opt/hostedtoolcache
      - name: Build
        run: docker build --target "$TARGET" --tag baton .
      - name: Start it as the chart does
        run: docker run --rm --read-only --tmpfs /tmp --tmpfs /cache:mode=1777 baton doctor
      # Set the variables REGISTRY and IMAGE, and the two secrets, to publish each release.
      - name: Publish
        if: github.ref_type == 'tag' && vars.IMAGE != ''
        env:
          REGISTRY: ${{ vars.REGISTRY }}
          IMAGE: ${{ vars.IMAGE }}
          USERNAME: ${{ secrets.REGISTRY_USERNAME }}
          PASSWORD: ${{ secrets.REGISTRY_PASSWORD }}
        run: |
          name="$REGISTRY/$IMAGE:${GITHUB_REF_NAME#v}"
          if [ "$TARGET" = cpu ]; then name="$name-cpu"; fi
          docker login --username "$USERNAME" --password-stdin "$REGISTRY" <<<"$PASSWORD"
          docker tag baton "$name"
          docker push "$name"

  chart:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: azure/setup-helm@v4
        with:
          version: v4.2.0
      - name: Render every example
        run: |
          for values in deploy/helm/baton/examples/*.yaml; do
            helm template baton deploy/helm/baton --values "$values" \
              --set model=someone/model,image.repository=baton >/dev/null
          done
      - name: Package
        run: helm package deploy/helm/baton --destination dist
      - uses: actions/upload-artifact@v4
        with:
          name: chart
          path: dist/*.tgz
