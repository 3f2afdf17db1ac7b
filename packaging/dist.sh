#!/bin/sh
# dist.sh VERSION ARCH... writes dist/ from the programs in bin/ARCH. Run it
# from the top of the checkout, as `make dist` does.
set -eu
export VERSION="$1" ARCH
shift
top=$PWD
nfpm=$(e2e/fixture nfpm)/nfpm
# Files carry the commit's time, so that building it again gives the same bytes.
SOURCE_DATE_EPOCH=${SOURCE_DATE_EPOCH:-$(git log -1 --format=%ct 2>/dev/null || date +%s)}
export SOURCE_DATE_EPOCH

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
rm -rf dist
mkdir dist
for ARCH; do
	name=cnimux_${VERSION}_linux_$ARCH
	packaging/stage.sh "bin/$ARCH" "$work/$name"
	tar -czf "dist/$name.tar.gz" -C "$work" --sort=name --owner=0 --group=0 --numeric-owner \
		--mtime="@$SOURCE_DATE_EPOCH" "$name"
	for format in deb rpm; do
		(cd "$work/$name" && "$nfpm" package -f "$top/packaging/nfpm.yaml" -p $format -t "$top/dist")
	done
done
cd dist
sha256sum cnimux* >SHA256SUMS
