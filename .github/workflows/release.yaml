# A version tag publishes static binaries, image archives and the chart as a GitHub release.
#
# To push the image too, set the variable IMAGE_REPOSITORY to HOST/PATH, and the secrets
# REGISTRY_USERNAME and REGISTRY_PASSWORD. The released chart then uses that image.
name: Release
on:
  push:
    tags: ["v[0-9]+.[0-9]+.[0-9]+*"]
permissions:
  contents: read
defaults:
  run:
    # Naming it turns on pipefail.
    shell: bash
jobs:
  chart:
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    steps:
      - uses: actions/checkout@v6
      - name: Install the Helm that CI tests with
        run: |
          conda create --quiet --yes --override-channels --channel conda-forge --prefix "$RUNNER_TEMP/helm" kubernetes-helm=4.2.0
          echo "$RUNNER_TEMP/helm/bin" >>"$GITHUB_PATH"
      - name: Check that the chart has the tag's version
        run: |
          for key in version appVersion; do
            grep -qxF "$key: ${GITHUB_REF_NAME#v}" config/chart/Chart.yaml || {
              echo "::error file=config/chart/Chart.yaml::$key is not ${GITHUB_REF_NAME#v}"
              exit 1
            }
          done
      - run: config/chart/check.sh
      - name: Name the pushed image
        if: vars.IMAGE_REPOSITORY != ''
        env:
          REPOSITORY: ${{ vars.IMAGE_REPOSITORY }}
        run: |
          sed -i "s|^  repository: .*|  repository: $REPOSITORY|" config/chart/values.yaml
          helm lint --strict --kube-version 1.31.0 config/chart
      - run: helm package config/chart --destination dist
      - uses: actions/upload-artifact@v7
        with:
          name: chart
          path: dist

  build:
    strategy:
      matrix:
        include:
          - {architecture: amd64, runner: ubuntu-24.04}
          - {architecture: arm64, runner: ubuntu-24.04-arm}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 40
    env:
      ARCHITECTURE: ${{ matrix.architecture }}
    steps:
      - uses: actions/checkout@v6
      - name: Build the image
        run: docker build --tag "serviceroute:${GITHUB_REF_NAME#v}" .
      - name: Pack the image, and the binary that it holds
        run: |
          version=${GITHUB_REF_NAME#v}
          docker cp "$(docker create "serviceroute:$version"):/usr/local/bin/serviceroute" .
          read -r _ built _ < <(./serviceroute --version)
          [[ $built == "$version" ]] || {
            echo "::error file=Cargo.toml::the version is $built, not $version"
            exit 1
          }
          mkdir dist
          tar -czf "dist/serviceroute-$version-linux-$ARCHITECTURE.tar.gz" serviceroute LICENSE
          docker save "serviceroute:$version" | gzip >"dist/serviceroute-$version-image-$ARCHITECTURE.tar.gz"
      - uses: actions/upload-artifact@v7
        with:
          name: ${{ matrix.architecture }}
          path: dist

  publish:
    needs: [chart, build]
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v8
        with:
          merge-multiple: true
      - name: Push the image
        if: vars.IMAGE_REPOSITORY != ''
        env:
          REPOSITORY: ${{ vars.IMAGE_REPOSITORY }}
          USERNAME: ${{ secrets.REGISTRY_USERNAME }}
          PASSWORD: ${{ secrets.REGISTRY_PASSWORD }}
        run: |
          version=${GITHUB_REF_NAME#v}
          docker login "${REPOSITORY%%/*}" --username "$USERNAME" --password-stdin <<<"$PASSWORD"
          for architecture in amd64 arm64; do
            docker load --input "serviceroute-$version-image-$architecture.tar.gz"
            docker tag "serviceroute:$version" "$REPOSITORY:$version-$architecture"
            docker push "$REPOSITORY:$version-$architecture"
          done
          docker buildx imagetools create --tag "$REPOSITORY:$version" "$REPOSITORY:$version"-{amd64,arm64}
      - name: Create the release
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
        run: |
          sha256sum serviceroute-* >SHA256SUMS
          flags=(--verify-tag --generate-notes)
          [[ $GITHUB_REF_NAME != *-* ]] || flags+=(--prerelease)
          gh release create "$GITHUB_REF_NAME" "${flags[@]}" serviceroute-* SHA256SUMS
