# Types LINE and a tab into an interactive zsh, and prints the line as completed, between < and >.
#
# Usage: zsh -f complete.zsh ROOT COMPLETIONS LINE
# ROOT is where zsh's packages are unpacked, and COMPLETIONS is a folder of completion functions.
root=$1 completions=$2 line=$3

module_path=($root/usr/lib/*/zsh/$ZSH_VERSION)
functions_path=($completions $root/usr/share/zsh/functions/**/*(/))
export ZDOTDIR=$completions
cat >$ZDOTDIR/.zshenv <<SETUP
unsetopt global_rcs
module_path=($module_path)
fpath=($functions_path)
SETUP
cat >$ZDOTDIR/.zshrc <<'SETUP'
autoload compinit && compinit -D -u
show() { zle complete-word; print -r "<$BUFFER>"; exit }
zle -N show && bindkey '^I' show
PS1=ready
SETUP

zmodload zsh/zpty
zpty shell $root/bin/zsh -i
zpty -r shell output '*ready*'
zpty -w -n shell "$line"$'\t'
zpty -r shell
