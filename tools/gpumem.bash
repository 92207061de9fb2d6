# shellcheck shell=bash
# SPDX-License-Identifier: Apache-2.0
# Completion for gpumem. The words come from its --help, so they cannot fall behind.

# _gpumem_offer SCRIPT ARGUMENT...: what a sed script picks from the output of gpumem.
_gpumem_offer() {
	local word

	while read -r word; do
		[[ ${word,,} != "${current,,}"* ]] || COMPREPLY+=("$prefix$word")
	done < <("${COMP_WORDS[0]}" "${@:2}" 2>/dev/null | sed -nE "$1")
}

_gpumem() {
	local command=${COMP_WORDS[1]} previous=${COMP_WORDS[COMP_CWORD - 1]}
	local current=${COMP_WORDS[COMP_CWORD]} prefix='' table=()

	COMPREPLY=()
	if ((COMP_CWORD == 1)); then
		_gpumem_offer 's/^  ([a-z]+) .*/\1/p' --help
	elif [[ $current == -* ]]; then
		_gpumem_offer 's/^ +(-., )?(--[-a-z]+).*/\2/p' "$command" --help
	elif [[ $command == load && $previous == --dtype ]]; then
		mapfile -t COMPREPLY < <(compgen -W 'bfloat16 float16 float32' -- "$current")
	elif [[ $command =~ ^(ls|who)$ && $previous =~ ^(-[a-zJ]*u|--user)$ ]]; then
		mapfile -t COMPREPLY < <(compgen -u -- "$current")
	elif [[ $command != plan && $previous =~ ^(-[a-zJ]*[os]|--output|--sort)$ ]]; then
		prefix=${current%"${current##*[,+]}"}
		current=${current#"$prefix"}
		[[ " ${COMP_WORDS[*]} " != *' --users '* ]] || table=(--users)
		[[ " ${COMP_WORDS[*]} " != *' --summary '* ]] || table=(--summary)
		_gpumem_offer 's/^  ([A-Z%]+) .*/\1/p' "${command/#top/ls}" "${table[@]}" --help
	elif [[ $command =~ ^(df|map|compact)$ || " ${COMP_WORDS[*]}" == *' --free'* ]]; then
		_gpumem_offer p df -no DEVICE
	fi
}

complete -o default -F _gpumem gpumem
