//! Jobs on a terminal: keyboard input, line buffering and job control.

use std::fs::{self, File};
use std::io::{Read, Write};

use rustix::fs::{Mode, OFlags};
use rustix::pty::{self, OpenptFlags};
use rustix::termios::{Winsize, tcsetwinsize};

use crate::harness::{Running, eventually, start_on};

crate::tests![
    rank_0_reads_the_keyboard_and_all_ranks_see_a_terminal,
    c_output_is_line_buffered,
    ctrl_c_ends_the_job_and_the_script_that_runs_it,
    a_caught_ctrl_c_arrives_once_and_a_second_ends_the_job,
    ctrl_z_stops_every_rank_until_fg,
    ranks_follow_the_window_size,
    keys_and_ctrl_c_reach_ranks_on_other_hosts,
];

struct Terminal {
    keyboard: File,
    screen: String,
    job: Running,
}

impl Terminal {
    fn run(script: &str) -> Terminal {
        let ours =
            pty::openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC).unwrap();
        pty::unlockpt(&ours).unwrap();
        rustix::io::ioctl_fionbio(&ours, true).unwrap();
        let flags = OFlags::RDWR | OFlags::NOCTTY | OFlags::CLOEXEC;
        let theirs = rustix::fs::open(pty::ptsname(&ours, []).unwrap(), flags, Mode::empty());
        let job = start_on(script, Some(theirs.unwrap().into()));
        Terminal { keyboard: ours.into(), screen: String::new(), job }
    }

    fn press(&mut self, keys: &str) {
        self.keyboard.write_all(keys.as_bytes()).unwrap();
    }

    #[track_caller]
    fn await_text(&mut self, text: &str, count: usize) {
        let seen = eventually(|| {
            // It ends in an error whenever the screen has nothing more for now.
            let _ = self.keyboard.read_to_string(&mut self.screen);
            self.screen.matches(text).count() == count
        });
        assert!(seen, "expected {text:?} {count} times in {:?}", self.screen);
    }
}

fn rank_0_reads_the_keyboard_and_all_ranks_see_a_terminal() {
    let mut terminal = Terminal::run(
        r#"$RW run sh -c 'test -t 0 && printf "name? "; read x; echo hello $x' : \
           sh -c 'test -t 1 && test -t 2 && ! read x'"#,
    );
    terminal.await_text("name? ", 1);
    terminal.press("me\n");
    terminal.await_text("hello me\r\n", 1);
    terminal.job.finish().expect(0, "");
}

fn c_output_is_line_buffered() {
    let mut terminal = Terminal::run("$RW run -n 2 sed s/in/out/");
    terminal.press("in\n");
    terminal.await_text("out\r\n", 1);
    terminal.press("\x04");
    terminal.job.finish().expect(0, "");
}

fn ctrl_c_ends_the_job_and_the_script_that_runs_it() {
    let mut terminal = Terminal::run("$RW run -n 3 sh -c 'echo ready; exec sleep 99'; exit 0");
    terminal.await_text("ready", 3);
    terminal.press("\x03");
    assert_eq!(terminal.job.finish().code, None);
}

fn keys_and_ctrl_c_reach_ranks_on_other_hosts() {
    let job = r#"exec $ACROSS -H a,b sh -c 'trap "echo caught; exit" INT; read x; echo got $x; sleep 99 & wait'"#;
    let mut terminal = Terminal::run(&format!("{}{job}", crate::hosts::RSH));
    terminal.press("me\n");
    terminal.await_text("got me\r\n", 1);
    terminal.await_text("got\r\n", 1);
    terminal.press("\x03");
    terminal.await_text("caught", 2);
    terminal.job.finish();
}

fn a_caught_ctrl_c_arrives_once_and_a_second_ends_the_job() {
    let mut terminal = Terminal::run("exec $RW run --grace 0.1 -n 2 $RANK rank block");
    terminal.await_text("ready", 2);
    terminal.press("\x03");
    std::thread::sleep(std::time::Duration::from_millis(500));
    terminal.await_text("caught", 2);
    assert_eq!(terminal.job.processes().len(), 4);
    terminal.press("\x03");
    terminal.await_text("the job was killed", 1);
    assert_eq!(terminal.job.finish().code, None);
}

fn ctrl_z_stops_every_rank_until_fg() {
    let mut terminal = Terminal::run(
        "set -m; mkfifo end
         $RW run sh -c 'echo $$ >0; echo ready; read x; echo got $x; echo >end' : \
                 sh -c 'echo $$ >1; echo ready; read x <end'
         echo status $?; read; fg >/dev/null",
    );
    terminal.await_text("ready\r\n", 2);
    terminal.press("\x1a");
    terminal.await_text("status 148", 1);
    for rank in ["0", "1"] {
        let status = format!("/proc/{}/status", terminal.job.read(rank).trim());
        assert!(eventually(|| fs::read_to_string(&status).unwrap().contains("T (stopped)")));
    }
    terminal.press("\nkey\n");
    terminal.await_text("got key", 1);
    terminal.job.finish().expect(0, "");
}

fn ranks_follow_the_window_size() {
    let mut terminal = Terminal::run(
        r#"$RW run -n 2 sh -c 'echo ready; until [ "$(stty size <&2)" = "31 97" ]; do sleep 0.05; done'"#,
    );
    terminal.await_text("ready", 2);
    let size = Winsize { ws_row: 31, ws_col: 97, ws_xpixel: 0, ws_ypixel: 0 };
    tcsetwinsize(&terminal.keyboard, size).unwrap();
    terminal.job.finish().expect(0, "");
}
